// Keeps XLA's CPU client from flushing denormal numbers to zero. deferfuse/compat/xla_denormals.py says how.
#pragma once

#include <cfenv>
#include <cstdint>

#include "redirect.h"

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

}  // namespace deferfuse::denormals
