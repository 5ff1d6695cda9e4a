// Chooses among the instruction sets at run time, so that one build serves every processor of its family.
#include <vector>

#include "kernels.h"

#if defined(JITNEY_X86)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__) || defined(__FreeBSD__)
#include <sys/auxv.h>
#endif

namespace jitney {

namespace portable { const Kernels* kernels(); }
namespace avx2 { const Kernels* kernels(); }
namespace avx_vnni { const Kernels* kernels(); }
namespace avx512 { const Kernels* kernels(); }
namespace avx512_vnni { const Kernels* kernels(); }
namespace avx512_bf16 { const Kernels* kernels(); }
namespace neon_dot { const Kernels* kernels(); }
namespace neon_i8mm { const Kernels* kernels(); }

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// The build defines JITNEY_HAS_name for each set that its compiler knows.
#if defined(JITNEY_X86)

#if defined(JITNEY_EMULATE)
constexpr bool kEmulated = true;
#else
constexpr bool kEmulated = false;
#endif

struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

void add_own_sets(std::vector<InstructionSet>& sets) {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(Leaf(1, 0).c & bit_F16C)) return;
  sets.push_back({"avx2", avx2::kernels()});
#if defined(JITNEY_HAS_avx_vnni)
  if (kEmulated || Leaf(7, 1).a >> 4 & 1) sets.push_back({"avx_vnni", avx_vnni::kernels()});
#endif
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return;
  sets.push_back({"avx512", avx512::kernels()});
  if (!kEmulated && !(Leaf(7, 0).c >> 11 & 1)) return;
  sets.push_back({"avx512_vnni", avx512_vnni::kernels()});
#if defined(JITNEY_HAS_avx512_bf16)
  if (!kEmulated && !(Leaf(7, 1).a >> 5 & 1)) return;
  sets.push_back({"avx512_bf16", avx512_bf16::kernels()});
#endif
}

#elif defined(JITNEY_HAS_neon_dot)

// A feature by its name on macOS, and by its bit in the first or second word of capabilities elsewhere.
bool has([[maybe_unused]] const char* name, [[maybe_unused]] int word, [[maybe_unused]] int bit) {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  return getauxval(word == 1 ? AT_HWCAP : AT_HWCAP2) >> bit & 1;
#elif defined(__FreeBSD__)
  unsigned long bits = 0;
  return elf_aux_info(word == 1 ? AT_HWCAP : AT_HWCAP2, &bits, sizeof bits) == 0 && bits >> bit & 1;
#else
  return false;
#endif
}

void add_own_sets(std::vector<InstructionSet>& sets) {
  if (!has("hw.optional.arm.FEAT_DotProd", 1, 20)) return;
  sets.push_back({"neon_dot", neon_dot::kernels()});
#if defined(JITNEY_HAS_neon_i8mm)
  if (has("hw.optional.arm.FEAT_I8MM", 2, 13)) sets.push_back({"neon_i8mm", neon_i8mm::kernels()});
#endif
}

#else

void add_own_sets(std::vector<InstructionSet>&) {}

#endif

const InstructionSet* available(int64_t index) {
  static const std::vector<InstructionSet>* sets = [] {  // never destroyed: a call may outlive static destructors
    auto* found = new std::vector<InstructionSet>{{"portable", portable::kernels()}};
    add_own_sets(*found);
    return found;
  }();
  return index >= 0 && index < static_cast<int64_t>(sets->size()) ? &(*sets)[index] : nullptr;
}

}  // namespace

const Kernels* kernels_for(int64_t isa) { return available(isa) ? available(isa)->kernels : nullptr; }

Tuning own_tuning() {
#if defined(JITNEY_X86)
  // Zen 3 decodes a sixth faster with a short reach, and streams rows from its L3 cache sooner than it unpacks again.
  if (__builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f")) return {1024, 2 << 20};
#endif
  return {};
}

}  // namespace jitney

// For tests that run the kernels without XLA.
extern "C" __attribute__((visibility("default"))) const jitney::Kernels* jitney_kernels(int index) {
  return jitney::kernels_for(index);
}

// The name of this processor's instruction set number `index`, the fastest being the last, or null past the end.
extern "C" __attribute__((visibility("default"))) const char* jitney_instruction_set(int index) {
  return jitney::available(index) ? jitney::available(index)->name : nullptr;
}
