// The instructions that read and write buffers.
#pragma once

#include <algorithm>

#include "tape/machine.h"

namespace tle::tape {

// The type in which a register holds an element.
template <class E>
using Held = std::conditional_t<std::is_floating_point_v<E>, E, uint64_t>;

// An instruction's words after its opcode.
struct Access {
  int32_t value, buffer, offset, scale, index, is_uniform;
};

template <int Planes>
struct Place {
  const View& view;
  const uint64_t* index;
  uint64_t offset, scale;

  TLE_OP Place(const Machine<Planes>& machine, const Access& access)
      : view(machine.views[access.buffer]),
        index(machine.template at<uint64_t>(access.index)),
        offset(access.offset),
        scale(access.scale) {}

  TLE_OP uint64_t word(int item) const { return offset + scale * index[item]; }
  TLE_OP bool has(uint64_t word) const { return word < uint64_t(view.words); }
};

template <class E, int Planes>
TLE_OP void load_as(const Machine<Planes>& machine, const Access& access) {
  constexpr int kItems = Machine<Planes>::kItems;
  const Place<Planes> place(machine, access);
  const int64_t word_stride = place.view.word_stride, item_stride = place.view.item_stride;
  const E* const data = static_cast<const E*>(place.view.data);
  const auto source = [&](int item) {
    const uint64_t word = place.word(item);
    return data + (place.has(word) ? word : 0) * word_stride;
  };
  Held<E>* const result = machine.template at<Held<E>>(access.value);
  const int count = machine.count;
  if (!access.is_uniform) {
    for (int item = 0; item < count; ++item) result[item] = source(item)[item * item_stride];
  } else if (const E* const first = source(0); item_stride == 0) {
    return void(std::fill_n(result, kItems, Held<E>(*first)));
  } else if (word_stride == kItems && std::is_same_v<E, Held<E>>) {
    return void(memcpy(result, first, kItems * sizeof(E)));
  } else {
    for (int item = 0; item < count; ++item) result[item] = first[item * item_stride];
  }
  if (count < kItems) std::fill(result + count, result + kItems, Held<E>(result[count - 1]));
}

template <class Visit>
TLE_OP void for_each_item(Truths items, Visit visit) {
  for (; items; items &= items - 1) visit(__builtin_ctzll(items));
}

template <class E, int Planes>
TLE_OP void add_to_total(const Machine<Planes>& machine, const Access& access, Truths active) {
  using Sum = std::conditional_t<std::is_floating_point_v<E>, double, uint64_t>;
  const Place<Planes> place(machine, access);
  const Held<E>* const values = machine.template at<Held<E>>(access.value);
  Terms& terms = *machine.terms;
  const auto add = [&](int item, Sum x) {
    const uint64_t word = place.word(item);
    if (place.has(word)) terms.add(static_cast<Total*>(place.view.data) + word, x);
  };
  if (!access.is_uniform) return for_each_item(active, [&](int item) { add(item, values[item]); });
  Sum sums[4] = {};
  if (active == ~Truths(0) >> (64 - Machine<Planes>::kItems)) {
    for (int item = 0; item < Machine<Planes>::kItems; item += 4) {
      for (int i = 0; i < 4; ++i) sums[i] += values[item + i];
    }
  } else {
    for_each_item(active, [&](int item) { sums[item % 4] += values[item]; });
  }
  add(0, (sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <bool kAdds, class E, int Planes>
TLE_OP void write_as(const Machine<Planes>& machine, const Access& access, Truths active) {
  constexpr int kItems = Machine<Planes>::kItems;
  const Place<Planes> place(machine, access);
  if (place.view.is_total) return add_to_total<E>(machine, access, active);
  const int64_t word_stride = place.view.word_stride, item_stride = place.view.item_stride;
  const Held<E>* const values = machine.template at<Held<E>>(access.value);
  E* const data = static_cast<E*>(place.view.data);
  const auto write = [&](uint64_t word, int item) {
    E& target = data[word * word_stride + item * item_stride];
    target = E(kAdds ? target + values[item] : values[item]);
  };
  if (item_stride == 0) active &= -active;  // all items agree, so one writes
  if (!access.is_uniform) {
    for_each_item(active, [&](int item) {
      if (const uint64_t word = place.word(item); place.has(word)) write(word, item);
    });
  } else if (const uint64_t word = place.word(0); !place.has(word)) {
    return;
  } else if (word_stride == kItems && active == machine.existing()) {
    E* __restrict const target = data + word * kItems;
    for (int item = 0; item < kItems; ++item)
      target[item] = E(kAdds ? target[item] + values[item] : values[item]);
  } else {
    for_each_item(active, [&](int item) { write(word, item); });
  }
}

template <int Planes>
__attribute__((noinline)) void load(const Machine<Planes>& machine, const Access& access) {
  with_type(machine.views[access.buffer].type,
            [&](auto element) { load_as<decltype(element)>(machine, access); });
}

template <bool kAdds, int Planes>
__attribute__((noinline)) void write(const Machine<Planes>& machine, const Access& access,
                                     Truths active) {
  with_type(machine.views[access.buffer].type,
            [&](auto element) { write_as<kAdds, decltype(element)>(machine, access, active); });
}

// Of scratch.
inline void clear(const View& view) {
  memset(view.data, 0, view.words * view.word_stride * 4 * registers_for(view.type));
}

}  // namespace tle::tape
