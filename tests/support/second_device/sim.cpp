// The device `sim`. Its memory is the host's, and the CPU's kernels do its work. __init__.py says what it is good for.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <set>

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

constexpr auto SIM = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(SIM, 0);

// Reads by the host. The copies that a kernel makes in order to run on the CPU are none.

std::atomic<int64_t> host_reads{0};
thread_local int kernel_depth = 0;

struct InKernel {
  InKernel() { ++kernel_depth; }
  ~InKernel() { --kernel_depth; }
};

void count_read() {
  if (!kernel_depth) ++host_reads;
}

// Memory

std::atomic<int64_t> used_bytes{0}, peak_bytes{0}, capacity{0};

struct Allocator final : c10::DeviceAllocator {
  struct Block {
    void* data;
    int64_t size;
  };

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    used_bytes -= block->size;
    c10::free_cpu(block->data);
    delete block;
  }

  at::DataPtr allocate(size_t bytes) override {
    const int64_t size = bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, used_bytes + size <= capacity, "sim out of memory. Tried to allocate ", size,
                     " bytes, with ", used_bytes.load(), " of ", capacity.load(), " in use.");
    auto* block = new Block{c10::alloc_cpu(std::max<size_t>(bytes, 1)), size};
    peak_bytes = std::max(peak_bytes.load(), used_bytes += size);
    return {block->data, block, &release, DEVICE};
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = used_bytes;
    stats.allocated_bytes[0].peak = peak_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {std::max<int64_t>(0, capacity - used_bytes), capacity.load()};
  }

  void resetPeakStats(c10::DeviceIndex) override { peak_bytes = used_bytes.load(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const at::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

Allocator allocator;
REGISTER_ALLOCATOR(SIM, &allocator);

// One device, whose streams and events have always finished their work.

struct Guard final : c10::impl::NoOpDeviceGuardImpl<SIM> {
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Stream getNewStream(c10::Device, int) const override { return getStream(DEVICE); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(DEVICE); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { count_read(); }
  void synchronizeStream(const c10::Stream&) const override { count_read(); }
  void synchronizeDevice(const c10::DeviceIndex) const override { count_read(); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

void resize_storage(const c10::Storage& storage, size_t bytes) {
  auto data = bytes ? allocator.allocate(bytes) : at::DataPtr(nullptr, DEVICE);
  if (const auto kept = std::min(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

// What `torch.Generator("sim")` makes.
struct Generator final : at::CPUGeneratorImpl {
  Generator() {
    device_ = DEVICE;
    key_set_ = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// Making, shaping and copying tensors

const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, c10::dtype_or_default(dtype));
}

// A CPU tensor with the same memory, which it keeps alive.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  auto keep_alive = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive,
                       tensor.options().device(at::kCPU));
}

Tensor on_device(const Tensor& tensor) { return tensor.defined() ? tensor.to(DEVICE) : tensor; }

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (to.is_cpu()) count_read();
  if (to.numel()) host_view(to).copy_(host_view(from));
  return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) {
    const size_t bytes = (c10::multiply_integers(size) + tensor.storage_offset()) * tensor.element_size();
    if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor resize_and_copy_from(const Tensor& from, const Tensor& to) {
  to.resize_(from.sizes());
  return copy_from(from, to, false);
}

at::Scalar item(const Tensor& tensor) {
  count_read();
  return host_view(tensor).item();
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, at::Storage storage) {
  return set_storage(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.element_size())}, {1});
}

Tensor& set_tensor(Tensor& tensor, const Tensor& source) {
  return set_storage(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// So that `module.to` keeps the parameters, as it does for a GPU.
bool can_share_impl(const Tensor& tensor, const Tensor& other) {
  auto is_plain = [](const Tensor& t) { return t.layout() == at::kStrided && !t.is_meta(); };
  return is_plain(tensor) && is_plain(other);
}

void record_stream(Tensor&, at::Stream) {}

// Computing

// As on a GPU, a single number may be on the CPU.
void require_on_device(const Tensor& tensor, const std::string& op) {
  TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || !tensor.dim(),
              "Expected all tensors to be on the same device, but found sim:0 and cpu, in ", op);
}

// Gives the CPU's kernels the state of the device's generator for a while.
at::Generator generator = at::detail::createCPUGenerator(0);

struct OwnDraws {
  OwnDraws() { swap(); }
  ~OwnDraws() { swap(); }

  static void swap() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    const auto state = cpu.get_state();
    cpu.set_state(generator.get_state());
    generator.set_state(state);
  }
};

// A GPU's host has to wait for these, most of them for the size of their result.
const std::set<std::string> READING_OPS = {
    "aten::nonzero", "aten::equal",    "aten::masked_select", "aten::bincount",
    "aten::_unique", "aten::_unique2", "aten::unique_dim",    "aten::unique_consecutive"};

bool has_mask(const c10::IValue& indices) {
  if (!indices.isOptionalTensorList()) return false;
  for (const auto& index : indices.toOptionalTensorVector()) {
    if (index && index->defined() && index->scalar_type() == at::kBool && !index->is_cpu()) return true;
  }
  return false;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& declared = op.schema().arguments();
  const auto arguments = torch::jit::last(*stack, declared.size());
  if (READING_OPS.count(name) || (name == "aten::index" && has_mask(arguments[1]))) count_read();

  const bool may_mix_devices = name.find("ctc_loss") != std::string::npos || name == "aten::_foreach_copy_";
  for (size_t i = 0; i < declared.size() && !may_mix_devices; ++i) {
    if (arguments[i].isTensor()) require_on_device(arguments[i].toTensor(), name);
    if (arguments[i].isTensorList() && declared[i].name() != "indices") {
      for (const auto& tensor : arguments[i].toTensorVector()) require_on_device(tensor, name);
    }
  }
  at::Generator given, stand_in;  // the CPU's kernels take only a generator of the CPU
  for (size_t i = 0; i < declared.size(); ++i) {
    auto& argument = (*stack)[stack->size() - declared.size() + i];
    if (argument.isGenerator()) {
      given = argument.toGenerator();
      TORCH_CHECK(given.device() == DEVICE, "Expected a 'sim' device type for generator but found 'cpu', in ", name);
      stand_in = at::detail::createCPUGenerator();
      stand_in.set_state(given.get_state());
      argument = stand_in;
    }
    // BatchNorm writes to these without declaring it, so a copy would not do.
    const bool is_statistic = declared[i].name() == "running_mean" || declared[i].name() == "running_var";
    if (is_statistic && argument.isTensor()) argument = host_view(argument.toTensor());
  }

  optional<OwnDraws> draws;
  if (!kernel_depth && op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace();
  InKernel in_kernel;
  at::native::cpu_fallback(op, stack);
  if (given.defined()) given.set_state(stand_in.get_state());
}

Tensor convolution(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias, IntArrayRef stride,
                   IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef output_padding,
                   int64_t groups) {
  require_on_device(input, "convolution");
  require_on_device(weight, "convolution");
  return on_device(at::convolution(host_view(input), host_view(weight), host_view(bias.value_or(Tensor())), stride,
                                   padding, dilation, transposed, output_padding, groups));
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                                        IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                                                        bool transposed, IntArrayRef output_padding, int64_t groups,
                                                        std::array<bool, 3> wanted) {
  const auto [of_input, of_weight, of_bias] =
      at::convolution_backward(host_view(grad), host_view(input), host_view(weight), IntArrayRef{grad.size(1)}, stride,
                               padding, dilation, transposed, output_padding, groups, wanted);
  return {on_device(of_input), on_device(of_weight), on_device(of_bias)};
}

// torch expects fused recurrent cells of any device but the CPU. Autograd differentiates these as they are written.

Tensor plus(const Tensor& gates, const optional<Tensor>& bias) { return bias && bias->defined() ? gates + *bias : gates; }

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& cell,
                                             const optional<Tensor>& input_bias, const optional<Tensor>& hidden_bias) {
  const auto gates = (plus(from_input, input_bias) + plus(from_hidden, hidden_bias)).chunk(4, 1);
  const auto next_cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next_cell.tanh(), next_cell, Tensor()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden,
                                    const optional<Tensor>& input_bias, const optional<Tensor>& hidden_bias) {
  const auto x = plus(from_input, input_bias).chunk(3, 1), h = plus(from_hidden, hidden_bias).chunk(3, 1);
  const auto candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate), Tensor()};
}

// Gloo works on the device's memory in place, and in the background.
void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& tensors = (*stack)[stack->size() - op.schema().arguments().size()];
  std::vector<Tensor> views;
  for (const auto& tensor : tensors.toTensorVector()) views.push_back(host_view(tensor));
  tensors = views;
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", resize_and_copy_from);
  m.impl("_local_scalar_dense", item);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", set_whole_storage);
  m.impl("set_.source_Tensor", set_tensor);
  m.impl("_has_compatible_shallow_copy_type", can_share_impl);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("convolution_overrideable", convolution);
  m.impl("convolution_backward_overrideable", convolution_backward);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_thnn_fused_lstm_cell", lstm_cell);
  m.impl("_thnn_fused_gru_cell", gru_cell);
}

TORCH_LIBRARY_IMPL(c10d, AutogradPrivateUse1, m) {
  m.impl("allreduce_", torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  m.impl("broadcast_", torch::CppFunction::makeFromBoxedFunction<&run_collective>());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(scaled_dot_product_attention, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(layer_norm, fp32)
  KERNEL_PRIVATEUSEONE(cross_entropy_loss, fp32)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY(sim, m) {
  m.def("host_reads", [] { return host_reads.load(); });
  m.def("set_capacity", [](int64_t bytes) { return capacity.exchange(bytes); });
  m.def("manual_seed", [](int64_t seed) { generator.set_current_seed(seed); });
  m.def("get_rng_state", [] { return generator.get_state(); });
  m.def("set_rng_state", [](const Tensor& state) { generator.set_state(state); });
}
