// Gives a CPU build of PyTorch a `cuda` or `mps` device. Its tensors are plain ones in host memory, and every op on them
// runs the CPU's kernel. All that lies above the kernels is real: autocast's lists, autograd's threads, device guards.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>

using namespace c10;
using at::Tensor;
using torch::jit::Stack;

// Python reads and sets these.
extern "C" {
int mock_is_capturing = 0;
int mock_uploads = 0;           // Copies from the host.
int mock_blocking_uploads = 0;  // Those of them that wait for the device.
int mock_reads = 0;             // Copies to the host, and ops that need a value there.
}

namespace {

DeviceType kind;
DispatchKey key;
thread_local DeviceIndex current = 0;

// ---- Devices and streams. Work is done at once, so there is nothing to wait for.

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kind; }
  DeviceIndex deviceCount() const noexcept override { return kind == kCUDA ? 2 : 1; }
  Device getDevice() const override { return Device(kind, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

// ---- Memory.

// The memory of `storage`, which this keeps alive, under another device's name.
DataPtr borrowed(const Storage& storage, Device device) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return DataPtr(storage.mutable_data(), new Storage(storage), release, device);
}

struct HostMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    return borrowed(Storage(Storage::use_byte_size_t(), bytes, GetCPUAllocator(), true), Device(kind, current));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

Allocator* const allocator = new HostMemory;

Tensor laid_out_as(Tensor tensor, const Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// The same elements in the same memory, said to be on `device`.
Tensor relabelled(const Tensor& tensor, Device device) {
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), borrowed(tensor.storage(), device),
                  device.is_cpu() ? GetCPUAllocator() : allocator, true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : key);
  return laid_out_as(at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype()), tensor);
}

Tensor on_host(const Tensor& tensor) { return relabelled(tensor, Device(kCPU)); }
Tensor on_device_of(const Tensor& tensor, const Tensor& other) { return relabelled(tensor, other.device()); }

// ---- Ops.

// Takes one call's arguments to the host, and its results back.
class Call {
 public:
  explicit Call(const std::string& name) : name(name), is_copy(name == "aten::copy_") {}

  void lower(IValue& value) {
    if (value.isTensor()) {
      value = lowered(value.toTensor(), is_copy);
    } else if (value.isTensorList()) {
      List<Tensor> tensors;
      for (const Tensor& tensor : value.toTensorVector()) tensors.push_back(lowered(tensor, false));
      value = tensors;
    } else if (value.isOptionalTensorList()) {  // Indices, which may be on the host.
      List<std::optional<Tensor>> indices;
      for (std::optional<Tensor> index : value.toOptionalTensorVector())
        indices.push_back(index ? lowered(*index, true) : index);
      value = indices;
    } else if (value.isDevice() && value.toDevice().type() == kind) {
      device = value.toDevice().has_index() ? value.toDevice() : Device(kind, current);
      value = Device(kCPU);
    }
  }

  // The kernel may have resized an argument.
  void update_arguments() {
    for (auto& [ours, hosts] : twins) {
      if (hosts.storage().data() != ours.storage().data()) {
        ours.storage().set_data_ptr_noswap(borrowed(hosts.storage(), ours.device()));
        ours.storage().set_nbytes(hosts.storage().nbytes());
      }
      if (hosts.sizes() != ours.sizes() || hosts.strides() != ours.strides()) laid_out_as(ours, hosts);
    }
  }

  void raise(IValue& value) {
    if (value.isTensor()) {
      value = raised(value.toTensor());
    } else if (value.isTensorList()) {
      List<Tensor> tensors;
      for (const Tensor& tensor : value.toTensorVector()) tensors.push_back(raised(tensor));
      value = tensors;
    }
  }

 private:
  Tensor lowered(const Tensor& tensor, bool may_be_on_host) {
    if (!tensor.defined()) return tensor;
    if (tensor.device().type() != kind) {
      TORCH_CHECK(may_be_on_host || !tensor.dim(), "Expected all tensors to be on the same device, but found cpu and ",
                  kind, " in ", name);
      return tensor;
    }
    TORCH_CHECK(is_copy || !device || *device == tensor.device(),
                "Expected all tensors to be on the same device, but found ", *device, " and ", tensor.device(), " in ",
                name);
    device = tensor.device();
    for (auto& [ours, hosts] : twins)
      if (ours.is_same(tensor)) return hosts;
    return twins.emplace_back(tensor, on_host(tensor)).second;
  }

  Tensor raised(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [ours, hosts] : twins)
      if (hosts.is_same(tensor)) return ours;
    if (is_copy) return tensor;
    for (auto& [ours, hosts] : twins)
      if (hosts.is_alias_of(tensor)) {
        Storage shared = ours.storage();
        return laid_out_as(
            at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, std::move(shared), ours.key_set(), tensor.dtype()),
            tensor);
      }
    bool is_double = tensor.scalar_type() == kDouble || tensor.scalar_type() == kComplexDouble;
    TORCH_CHECK_TYPE(kind != kMPS || !is_double,
                     "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
    return relabelled(tensor, device.value_or(Device(kind, current)));
  }

  const std::string& name;
  const bool is_copy;
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> twins;  // Each argument, and what the kernel gets for it.
};

void count_traffic(const std::string& name, const IValue* arguments) {
  if (name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero") {
    TORCH_CHECK(!mock_is_capturing, "CUDA error: operation not permitted when stream is capturing");
    mock_reads++;
  } else if (name == "aten::copy_") {
    const Tensor &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
    if (to.is_cpu() == from.is_cpu() || !to.numel()) return;
    TORCH_CHECK(!mock_is_capturing, "Cannot copy between CPU and CUDA tensors during CUDA graph capture.");
    mock_reads += to.is_cpu();
    mock_uploads += from.is_cpu();
    mock_blocking_uploads += from.is_cpu() && !arguments[2].toBool();
  }
}

// `tensor.set_(storage, offset, sizes, strides)`, which the CPU's kernel would do to the twin alone.
void set_storage(const IValue* arguments) {
  TensorImpl* tensor = arguments[0].toTensor().unsafeGetTensorImpl();
  std::vector<int64_t> sizes = arguments[3].toIntVector(), strides = arguments[4].toIntVector();
  tensor->set_storage_keep_dtype(arguments[1].toStorage());
  if (strides.size() == sizes.size()) {
    tensor->set_sizes_and_strides(IntArrayRef(sizes), IntArrayRef(strides), arguments[2].toInt());
  } else {
    tensor->set_sizes_contiguous(sizes);
  }
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  const std::string& name = op.schema().name();
  size_t count = op.schema().arguments().size(), first = stack->size() - count;
  if (name == "aten::set_" && count == 5 && (*stack)[first + 1].isStorage()) {
    set_storage(stack->data() + first);
    stack->resize(first + 1);
    return;
  }
  count_traffic(name, stack->data() + first);
  Call call(name);
  for (size_t at = first; at < stack->size(); at++) call.lower((*stack)[at]);
  {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    impl::ExcludeDispatchKeyGuard without_autocast(autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  call.update_arguments();
  for (size_t at = first; at < stack->size(); at++) call.raise((*stack)[at]);
}

torch::CppFunction on_the_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

}  // namespace

// A negative index changes nothing.
extern "C" int mock_exchange_device(int index) {
  return Guard().exchangeDevice(Device(kind, index < 0 ? -1 : index)).index();
}

// What is made with `new` here stays registered for the life of the process.
extern "C" void mock_install(int is_mps) {
  using torch::Library;
  kind = is_mps ? kMPS : kCUDA;
  key = is_mps ? DispatchKey::MPS : DispatchKey::CUDA;
  new impl::DeviceGuardImplRegistrar(kind, new Guard);
  SetAllocator(kind, allocator);
  if (is_mps) {
    at::MPSHooksRegistry()->Register("MPSHooks", [] { return std::make_unique<Hooks<at::MPSHooksInterface>>(); });
  } else {
    at::CUDAHooksRegistry()->Register(
        "CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks<at::CUDAHooksInterface>>(); });
  }
  (new Library(Library::IMPL, "_", key, __FILE__, __LINE__))->fallback(on_the_host());
  // These have a kernel for any backend, which would be chosen before the fallback.
  auto* aten = new Library(Library::IMPL, "aten", key, __FILE__, __LINE__);
  for (const char* name : {"copy_", "native_layer_norm", "native_group_norm", "convolution", "convolution_backward"})
    aten->impl(name, on_the_host());
  auto* own = new Library(Library::DEF, "mock_device", std::nullopt, __FILE__, __LINE__);
  own->def("on_host(Tensor tensor) -> Tensor", &on_host);
  own->def("on_device_of(Tensor tensor, Tensor other) -> Tensor", &on_device_of);
}
