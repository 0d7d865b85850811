// The device guard, with its streams and events.
//
// A thread's streams share its tape, and all share one launch queue. An op follows those whose
// results it uses. That order satisfies every wait, so a wait does nothing and ends no region.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "device.h"
#include "signature.h"

namespace deferfuse {

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  using Event = std::shared_ptr<Mark>;
  static Event& event_at(void* event) { return *static_cast<Event*>(event); }
  static c10::Stream stream_of(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

  // A program that has not used the device waits for nothing, and must not start it by asking.
  static Event mark() {
    if (!active) {
      Event passed(new Mark{&first_tape, 0});
      passed->region = 0;
      passed->reached = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
      return passed;
    }
    DeviceTape& tape = own_tape();
    std::lock_guard guard(recording_lock);
    return tape.mark();
  }

  // Autograd starts a thread for each device, after which no forked child could run a backward pass.
  static inline std::atomic<bool> was_absent{false};
  c10::DeviceIndex deviceCount() const noexcept override { return active ? 1 : (was_absent = true, 0); }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override { check_index(device.index()); }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return kDevice;
  }

  c10::Stream getStream(c10::Device) const noexcept override { return stream_of(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_of(0); }
  c10::Stream getNewStream(c10::Device, int priority) const override {
    static std::atomic<c10::StreamId> next{kStreamStep};
    return stream_of(next.fetch_add(kStreamStep) | (priority < 0 ? kHighPriority : 0));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high) const override {
    return getNewStream(device, -int(high));
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream_of(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream&) const override { return !active || call_python<bool>("events.query", mark()); }
  void synchronizeStream(const c10::Stream&) const override { synchronizeDevice(0); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    check_index(index);
    if (active) call_python("frontend.synchronize");
  }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag flag) const override {
    bool is_timed = active && flag == c10::EventFlag::BACKEND_DEFAULT;
    if (is_timed) call_python("events.before_timing");
    Event place = mark();
    if (is_timed) call_python("events.start_timing", place);
    if (*event == nullptr) *event = new Event;
    event_at(*event) = std::move(place);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return !active || call_python<bool>("events.query", event_at(event)); }
  void synchronizeEvent(void* event) const override { if (active) call_python("events.wait", event_at(event)); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return 1000 * (event_at(end)->reached - event_at(start)->reached);
  }
};

}  // namespace deferfuse
