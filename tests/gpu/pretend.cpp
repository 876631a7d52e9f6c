// The parts of a pretend GPU that Python cannot supply. See pretend.py.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {
const c10::Device kGpu(c10::kCUDA, 0);

// Autograd asks for the device's streams and records events on them. There is only ever one.
struct OneStream final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static c10::Stream only() { return c10::Stream(c10::Stream::DEFAULT, kGpu); }
  c10::Device getDevice() const override { return kGpu; }
  c10::Device exchangeDevice(c10::Device) const override { return kGpu; }
  c10::Stream getStream(c10::Device) const noexcept override { return only(); }
  c10::Stream getDefaultStream(c10::Device) const override { return only(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Present final : at::CUDAHooksInterface {
  explicit Present(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

struct Relabelled : c10::TensorImpl {
  static constexpr auto device_field = &Relabelled::device_opt_;  // which is protected
};
}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OneStream);
namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Present)
}

// Give `alias` the memory and layout of `source`, and say that it is on the GPU or on the CPU.
extern "C" void relabel(c10::TensorImpl* alias, c10::TensorImpl* source, bool on_gpu) {
  const c10::Device device = on_gpu ? kGpu : c10::Device(c10::kCPU);
  alias->shallow_copy_from(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(source));
  alias->_change_backend_component_keys(device);
  alias->*Relabelled::device_field = device;
}
