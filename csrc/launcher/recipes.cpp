#include "launcher/recipes.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "cuda/compare.h"

namespace tle {
namespace {

constexpr int kBlockBytes =
    24 * 1024;  // if groups are small enough, so that blocks can share an SM

std::mutex mutex;
std::map<int, std::unordered_map<std::string, Functions>> provided;  // for each device

int64_t blocks_for(int64_t count, int per_block) {
  return std::min<int64_t>((count + per_block - 1) / per_block, INT32_MAX);
}

void start_groups(const Function& function, Group group, int word_bytes, const Launch& launch,
                  void* stream) {
  const int bytes = group.words * word_bytes;
  int groups = kBlockThreads / group.threads;
  while (groups > 1 && groups * bytes > kBlockBytes) groups /= 2;
  function.launch({blocks_for(launch.batch.count, groups * group.matrices), groups * group.threads,
                   groups * bytes},
                  stream, &launch);
}

}  // namespace

std::string recipe_of(const char* kernel, int dtype, Problem p, const Layout& layout,
                      const Choice& choice) {
  std::string recipe;
  recipe.reserve(80);
  recipe.append(kernel).append(" ").append(kSchemeNames[int(choice.scheme)]);
  for (const int number : {dtype, p.m, p.n, p.k, p.flags, layout.words, choice.group.team_size(),
                           choice.group.words, choice.redo.threads}) {
    recipe.append(" ").append(std::to_string(number));
  }
  return recipe;
}

Functions functions_for(const std::string& recipe, int device) {
  const std::lock_guard lock(mutex);
  const auto& table = provided[device];
  if (const auto found = table.find(recipe); found != table.end()) return found->second;
  // _cuda/runtime.py knows this message.
  throw std::runtime_error("torch_linalg_ext: cuda:" + std::to_string(device) + " lacks <" +
                           recipe + ">");
}

void provide(const std::string& recipe, Functions functions) {
  const std::lock_guard lock(mutex);
  provided[functions.main->device][recipe] = functions;
}

void start(Functions functions, const Choice& choice, const Launch& launch, void* stream) {
  start_groups(*functions.main, choice.group, choice.word_bytes, launch, stream);
  if (choice.redo.threads)
    start_groups(*functions.redo, choice.redo, choice.word_bytes, launch, stream);
}

int pack_bytes() { return 0; }

void compare(const Comparison& c, const Executor& executor) {
  const Function& function =
      *functions_for("isclose " + std::to_string(int(c.type)), executor.device).main;
  function.launch({blocks_for(c.batch.count, kCompareBlock), kCompareThreads, 0}, executor.stream,
                  &c);
}

}  // namespace tle
