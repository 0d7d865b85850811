// Keeps the last few large blocks that XLA's CPU client frees, and spare address space for when memory
// runs out. deferfuse/compat/xla_memory.py says why.
//
// They stay malloc's own blocks, so it does not matter who made one, or who frees it in the end.
#pragma once

#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <span>
#include <string>

namespace deferfuse::large_blocks {

// From this size malloc maps each block afresh.
constexpr size_t kLarge = size_t(1) << 25;

// No lock, since a fork may come at any time.
inline std::array<std::atomic<void*>, 4> kept;
inline std::array<std::atomic<size_t>, 4> sizes;  // only hints
inline std::atomic<size_t> turn;

inline void keep(void* block) {
  size_t size = malloc_usable_size(block);
  if (size < kLarge) return free(block);
  size_t place = std::find(kept.begin(), kept.end(), nullptr) - kept.begin();
  if (place == kept.size()) place = turn++ % kept.size();
  sizes[place] = size;
  free(kept[place].exchange(block));
}

inline void release() {
  for (auto& block : kept) free(block.exchange(nullptr));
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
  if (size >= kLarge && (*block = take(alignment, size))) return 0;
  if (posix_memalign(block, alignment, size) == 0) return 0;
  release();
  int error;
  while ((error = posix_memalign(block, alignment, size)) != 0 && size <= kSpareBytes && spend(kSpares / 2)) {}
  return error;
}

// Redirects the calls that one loaded library makes. Returns how many functions it found.
inline int serve(const std::string& library) {
  std::pair<const char*, int> search{library.c_str(), 0};
  dl_iterate_phdr([](dl_phdr_info* module, size_t, void* context) {
    auto& [wanted, found] = *static_cast<decltype(search)*>(context);
    if (!std::strstr(module->dlpi_name, wanted)) return 0;
    uintptr_t base = module->dlpi_addr, page = getpagesize(), tables[DT_NUM] = {}, sealed = 0, unsealed = 0;
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      if (segment.p_type == PT_GNU_RELRO) sealed = (base + segment.p_vaddr) & -page, unsealed = (base + segment.p_vaddr + segment.p_memsz) & -page;
      if (segment.p_type != PT_DYNAMIC) continue;
      for (auto* entry = reinterpret_cast<ElfW(Dyn)*>(base + segment.p_vaddr); entry->d_tag != DT_NULL; ++entry)
        if (entry->d_tag < DT_NUM) tables[entry->d_tag] = entry->d_un.d_val;
    }
    // Not every loader has added the base to these.
    auto table = [&](int tag) { return tables[tag] + (tables[tag] < base ? base : 0); };
    if (tables[DT_PLTREL] != DT_RELA) return 1;
    for (const auto& call : std::span(reinterpret_cast<ElfW(Rela)*>(table(DT_JMPREL)), tables[DT_PLTRELSZ] / sizeof(ElfW(Rela)))) {
      const auto& symbol = reinterpret_cast<ElfW(Sym)*>(table(DT_SYMTAB))[ELF64_R_SYM(call.r_info)];
      std::string_view name = reinterpret_cast<const char*>(table(DT_STRTAB)) + symbol.st_name;
      void* ours = name == "free" ? reinterpret_cast<void*>(keep) : name == "posix_memalign" ? reinterpret_cast<void*>(allocate) : nullptr;
      uintptr_t slot = base + call.r_offset;
      bool is_sealed = sealed <= slot && slot < unsealed;
      if (!ours || (is_sealed && mprotect(reinterpret_cast<void*>(slot & -page), page, PROT_READ | PROT_WRITE))) continue;
      *reinterpret_cast<void**>(slot) = ours;
      if (is_sealed) mprotect(reinterpret_cast<void*>(slot & -page), page, PROT_READ);
      ++found;
    }
    return 1;
  }, &search);
  return search.second;
}

}  // namespace deferfuse::large_blocks
