// Keeps the last few large blocks that XLA's CPU client frees, and spare address space for when memory
// runs out. deferfuse/compat/xla_memory.py says why.
//
// They stay malloc's own blocks, so it does not matter who made one, or who frees it in the end.
#pragma once

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "../redirect.h"

namespace deferfuse::large_blocks {

// From this size malloc maps each block afresh.
constexpr size_t kLarge = size_t(1) << 25;

// No lock, since a fork may come at any time.
inline std::array<std::atomic<void*>, 4> kept;
inline std::array<std::atomic<size_t>, 4> sizes;  // only hints
inline std::atomic<size_t> turn;

// Malloc hands a smaller block's pages back, or not, by chance. So these are kept too, up to a total.
namespace medium {

constexpr size_t kLeast = size_t(1) << 16, kTotal = size_t(1) << 26;
inline std::array<std::atomic<void*>, 128> kept;
inline std::array<std::atomic<size_t>, 128> sizes;  // only hints
inline std::atomic<size_t> turn, total;

inline void* exchange(size_t place, void* block, size_t size) {
  total += size, sizes[place] = size;
  void* old = kept[place].exchange(block);
  total -= malloc_usable_size(old);
  return old;
}

inline void keep(void* block, size_t size) {
  for (size_t tries = 0; total + size > kTotal && tries < kept.size(); ++tries) free(exchange(turn++ % kept.size(), nullptr, 0));
  size_t place = std::find(kept.begin(), kept.end(), nullptr) - kept.begin();
  free(exchange(place < kept.size() ? place : turn++ % kept.size(), block, size));
}

inline void* take(size_t alignment, size_t size) {
  for (size_t place = 0; place < kept.size(); ++place) {
    if (sizes[place] < size || sizes[place] > size + size / 8) continue;
    void* block = exchange(place, nullptr, 0);
    if (malloc_usable_size(block) >= size && reinterpret_cast<uintptr_t>(block) % alignment == 0) return block;
    free(block);
  }
  return nullptr;
}

}  // namespace medium

inline void keep(void* block) {
  size_t size = malloc_usable_size(block);
  if (size < kLarge) return size < medium::kLeast ? free(block) : medium::keep(block, size);
  size_t place = std::find(kept.begin(), kept.end(), nullptr) - kept.begin();
  if (place == kept.size()) place = turn++ % kept.size();
  sizes[place] = size;
  free(kept[place].exchange(block));
}

inline void release() {
  for (auto& block : kept) free(block.exchange(nullptr));
  for (size_t place = 0; place < medium::kept.size(); ++place) free(medium::exchange(place, nullptr, 0));
}

// The kept block that is nearest in size. Resizing it keeps the pages that it has.
inline void* take(size_t alignment, size_t size) {
  auto distance = [&](size_t at) { return kept[at] ? std::max<size_t>(sizes[at], size) - std::min<size_t>(sizes[at], size) : SIZE_MAX; };
  size_t nearest = 0;
  for (size_t at = 1; at < kept.size(); ++at) if (distance(at) < distance(nearest)) nearest = at;
  void* block = kept[nearest].exchange(nullptr);
  void* resized = block ? realloc(block, size) : nullptr;
  if (resized && reinterpret_cast<uintptr_t>(resized) % alignment == 0) return resized;
  free(resized ? resized : block);
  return nullptr;
}

// Address space that is set aside, and never touched. Half of it is for launches, and half for the compiler.
constexpr size_t kSpareBytes = size_t(1) << 24, kSpares = 32;
inline std::array<std::atomic<void*>, kSpares> spares;
inline std::atomic<uint8_t> is_short{true};

// Returns how many spares there are.
inline size_t reserve() {
  size_t count = 0;
  for (auto& spare : spares) {
    void* made = spare ? MAP_FAILED : mmap(nullptr, kSpareBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (void* old = made == MAP_FAILED ? nullptr : spare.exchange(made)) munmap(old, kSpareBytes);
    count += spare != nullptr;
  }
  is_short = count < kSpares;
  return count;
}

// Frees a spare, the last first, unless that leaves fewer than `kept_back`.
inline bool spend(size_t kept_back) {
  is_short = true;
  for (size_t at = kSpares; at-- > kept_back;)
    if (void* spare = spares[at].exchange(nullptr)) return munmap(spare, kSpareBytes), true;
  return false;
}

inline int allocate(void** block, size_t alignment, size_t size) {
  if (size >= medium::kLeast && (*block = size >= kLarge ? take(alignment, size) : medium::take(alignment, size))) return 0;
  if (posix_memalign(block, alignment, size) == 0) return 0;
  release();
  int error;
  while ((error = posix_memalign(block, alignment, size)) != 0 && size <= kSpareBytes && spend(kSpares / 2)) {}
  return error;
}

inline int serve(const std::string& library) {
  return redirect(library, {{"free", reinterpret_cast<void*>(keep)}, {"posix_memalign", reinterpret_cast<void*>(allocate)}});
}

}  // namespace deferfuse::large_blocks
