// Keeps XLA's CPU client from flushing denormal numbers to zero. deferfuse/compat/xla_denormals.py says how.
#pragma once

#include <xla/ffi/api/ffi.h>

#include <cfenv>
#include <cstdint>
#include <latch>

#include "../redirect.h"

namespace deferfuse::denormals {

inline int set_rounding(int mode) {
#if defined(__x86_64__)
  constexpr unsigned kFlushesResults = 0x8000, kFlushesOperands = 0x40;
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() & ~(kFlushesResults | kFlushesOperands));
#elif defined(__aarch64__)
  constexpr uint64_t kFlushes = 1 << 24;
  uint64_t control;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control & ~kFlushes));
#endif
  return std::fesetround(mode);
}

inline int keep(const std::string& library) {
  return redirect(library, {{"fesetround", reinterpret_cast<void*>(set_rounding)}});
}

// For a pool that had started by then. No task ends until all have begun, so each thread gets one.
inline xla::ffi::Error visit(xla::ffi::ThreadPool pool, xla::ffi::RemainingRets) {
  auto arrivals = std::make_shared<std::latch>(pool.num_threads());
  for (int64_t task = 0; task < pool.num_threads(); ++task)
    pool.Schedule([arrivals] { set_rounding(std::fegetround()), arrivals->arrive_and_wait(); });
  return xla::ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(visitor, visit, xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingRets());

}  // namespace deferfuse::denormals
