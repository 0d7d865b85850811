// The device's random generator.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/core/ivalue.h>

#include <span>

namespace deferfuse {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
inline const c10::Device kDevice(kType, 0);

// A seed and a count of draws, both on the host, so that randomness never cuts a region.
// The state is those two numbers as 16 little-endian bytes. Users store it: keep the format.
struct Generator final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};

  Generator() : c10::GeneratorImpl(kDevice, kKeys) {}
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  uint64_t current_seed() const override { return words[0]; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return words[0];
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof words, "A tpu generator's state has ", sizeof words,
                " bytes, but this one has ", state.numel(), ". Was it saved from another device?");
    std::memcpy(words, state.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto state = at::detail::empty_cpu({sizeof words}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), words, sizeof words);
    return state.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    std::memcpy(copy->words, words, sizeof words);
    return copy;
  }
};
inline at::Generator& default_generator = *new at::Generator(at::make_generator<Generator>());

// Takes one draw's seed and offset, as the four 32-bit words that a lowering gets.
inline std::array<int64_t, 4> draw(std::span<c10::IValue> arguments) {
  at::Generator generator = default_generator;
  for (const auto& value : arguments)
    if (value.isGenerator() && value.toGenerator().defined()) generator = value.toGenerator();
  std::lock_guard guard(generator.mutex());
  uint64_t seed = generator.current_seed(), offset = generator.get_offset();
  generator.set_offset(offset + 1);
  return {uint32_t(seed), int64_t(seed >> 32), uint32_t(offset), int64_t(offset >> 32)};
}

}  // namespace deferfuse
