// Gives one library other functions in place of some that it imports. No other library is affected.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <span>
#include <string>

namespace deferfuse {

using Replacements = std::map<std::string_view, void*>;

// Redirects the calls that one loaded library makes. Returns how many functions it found.
inline int redirect(const std::string& library, const Replacements& replacements) {
  std::tuple<const char*, const Replacements&, int> search{library.c_str(), replacements, 0};
  dl_iterate_phdr([](dl_phdr_info* module, size_t, void* context) {
    auto& [wanted, replacements, found] = *static_cast<decltype(search)*>(context);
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
      void* ours = replacements.contains(name) ? replacements.at(name) : nullptr;
      uintptr_t slot = base + call.r_offset;
      bool is_sealed = sealed <= slot && slot < unsealed;
      if (!ours || (is_sealed && mprotect(reinterpret_cast<void*>(slot & -page), page, PROT_READ | PROT_WRITE))) continue;
      *reinterpret_cast<void**>(slot) = ours;
      if (is_sealed) mprotect(reinterpret_cast<void*>(slot & -page), page, PROT_READ);
      ++found;
    }
    return 1;
  }, &search);
  return std::get<int>(search);
}

}  // namespace deferfuse
