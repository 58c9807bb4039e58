#include "bindings/tensors.h"

#include <algorithm>

#include "cpu/pages.h"

namespace tle {

// Taking a large output's fresh pages one at a time costs several times more than filling them.
constexpr int64_t kLargeOutput = 1 << 20;  // elements

void broadcast_into(Shape& shape, const Tensor& tensor, int rank) {
  const auto sizes = tensor.sizes();
  STD_TORCH_CHECK(int(sizes.size()) >= rank, "torch_linalg_ext: an operand has too few dimensions");
  const size_t dims = sizes.size() - rank;
  if (dims > shape.size()) shape.insert(shape.begin(), dims - shape.size(), 1);
  for (size_t d = 0; d < dims; ++d) {
    int64_t& size = shape[shape.size() - dims + d];
    STD_TORCH_CHECK(size == sizes[d] || size == 1 || sizes[d] == 1,
                    "torch_linalg_ext: the operands do not broadcast");
    if (size == 1) size = sizes[d];
  }
}

Tensor allocate(const Shape& shape, ScalarType dtype, const Tensor& like, bool by_columns) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0; stride *= std::max<int64_t>(shape[d], 1))
    strides[d] = stride;
  if (by_columns) {
    strides.end()[-1] = std::max<int64_t>(shape.end()[-2], 1);
    strides.end()[-2] = 1;
  }
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  namespace abi = torch::stable::detail;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(),
                               abi::to<int32_t>(abi::from(dtype)), device_type,
                               like.get_device_index(), &handle) != TORCH_SUCCESS) {
    // The stable ABI drops the cause. native.py knows this message.
    throw std::runtime_error("torch_linalg_ext: could not allocate an output");
  }
  Tensor tensor(handle);
  if (stride >= kLargeOutput && tensor.is_cpu()) {
    ask_for_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size());
  }
  return tensor;
}

Loop::Loop(const Shape& shape) {
  for (size_t d = shape.size(); d-- > 0;) dims_.push_back({shape[d], {}});
}

void Loop::add(const Tensor& tensor, int rank, int parts, Strided strided) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int batch_dims = int(sizes.size()) - rank;
  for (int d = 0; d < batch_dims; ++d) {
    dims_[batch_dims - 1 - d].strides[count_] = sizes[d] == 1 ? 0 : strides[d] * parts;
  }
  if (rank > 0) strided.row_stride = strides[batch_dims] * parts;
  strided.col_stride = rank > 1 ? strides[batch_dims + 1] * parts : parts;
  strided.data = const_cast<void*>(tensor.const_data_ptr());  // backends write to outputs only
  // A lazily zero or storage-less tensor has elements but no memory.
  STD_TORCH_CHECK(strided.data || tensor.numel() == 0, "torch_linalg_ext: a tensor has no data");
  unit_bytes_[count_] = tensor.element_size() / parts;
  tensors_[count_++] = strided;
}

void Loop::skip() { tensors_[count_++] = {}; }

void Loop::add_dimension(int64_t size, const int64_t (&strides)[kMaxOperands]) {
  Dimension dimension{size, {}};
  std::copy_n(strides, kMaxOperands, dimension.strides);
  dims_.insert(dims_.begin(), dimension);
}

void Loop::follow_first_tensor() {
  std::stable_sort(dims_.begin(), dims_.end(), [](const Dimension& x, const Dimension& y) {
    // As unsigned numbers less one, the strides of broadcast dimensions come last.
    return uint64_t(x.strides[0] - 1) < uint64_t(y.strides[0] - 1);
  });
}

void Loop::advance(int i, int64_t units) {
  tensors_[i].data = static_cast<char*>(tensors_[i].data) + units * unit_bytes_[i];
}

void Loop::merge_dimensions() {
  size_t kept = 0;
  for (const Dimension& next : dims_) {
    if (next.size == 1) continue;
    bool continues = kept > 0;
    for (int i = 0; continues && i < count_; ++i) {
      continues = next.strides[i] == dims_[kept - 1].strides[i] * dims_[kept - 1].size;
    }
    if (continues) {
      dims_[kept - 1].size *= next.size;
    } else {
      dims_[kept++] = next;
    }
  }
  dims_.resize(kept);
}

void Loop::for_each_batch(const Run& run) {
  if (std::any_of(dims_.begin(), dims_.end(), [](const Dimension& d) { return d.size == 0; }))
    return;
  merge_dimensions();
  int64_t position = 0;
  split(int(dims_.size()), position, run);
}

void Loop::split(int dims, int64_t& position, const Run& run) {
  if (dims > kMaxBatchDims) {
    const Dimension& outer = dims_[dims - 1];
    for (int64_t index = 0; index < outer.size; ++index) {
      split(dims - 1, position, run);
      for (int i = 0; i < count_; ++i) advance(i, outer.strides[i]);
    }
    for (int i = 0; i < count_; ++i) advance(i, -outer.size * outer.strides[i]);
    return;
  }
  Batch batch;
  batch.dims = dims;
  for (int d = 0; d < dims; ++d) {
    for (int i = 0; i < count_; ++i) {
      Strided& tensor = tensors_[i];
      tensor.batch_strides[d] = dims_[d].strides[i];
      tensor.linear = d == 0 || (tensor.linear &&
                                 tensor.batch_strides[d] == tensor.batch_strides[0] * batch.count);
    }
    batch.sizes[d] = dims_[d].size;
    batch.count *= dims_[d].size;
  }
  run(batch, tensors_, position);
  position += batch.count;
}

}  // namespace tle
