// Float32 products, as panels for oneDNN's micro-kernel. Its whole `matmul` takes 20 microseconds
// to start, and MKL runs at less than half its speed on AMD's processors that have AVX-512.
// Each thread keeps the micro-kernels that it has used: 20 KiB each, and a few for each shape.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>

// Not every build of torch has it.
namespace at::native::cpublas {
__attribute__((weak)) TORCH_API void brgemm(int64_t rows, int64_t columns, int64_t depth, int64_t left_stride,
                                            int64_t right_stride, int64_t result_stride, const bool adds,
                                            const float* left, const float* right, float* result, bool is_paired);
}

namespace deferfuse::cpu {

// A panel of the right operand stays in the first cache, and a block of the left in the second.
constexpr int64_t kPanelWidth = 64, kPanelDepth = 256, kBlockHeight = 384;
// With no more rows than this, copying a panel takes longer than using it.
constexpr int64_t kFewRows = 16;

// One of its strides is 1.
struct Matrix {
  float* data;
  int64_t rows, columns, down, across;

  Matrix transposed() const { return {data, columns, rows, across, down}; }
  Matrix block(int64_t row, int64_t height, int64_t column, int64_t width) const {
    return {data + row * down + column * across, std::min(height, rows - row), std::min(width, columns - column), down, across};
  }

  Matrix copied_to(float* target, int64_t stride) const {
    using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
    int64_t whole_rows = rows & -4, whole_columns = columns & -4;
    if (across == 1) {
      for (int64_t row = 0; row < rows; ++row) std::memcpy(target + row * stride, data + row * down, columns * sizeof(float));
      return {target, rows, columns, stride, 1};
    }
    for (int64_t column = 0; column < whole_columns; column += 4)
      for (int64_t row = 0; row < whole_rows; row += 4) {
        Four lines[4];
        for (int at = 0; at < 4; ++at) lines[at] = *reinterpret_cast<Four*>(data + (column + at) * across + row);
#pragma GCC unroll 4
        for (int at = 0; at < 4; ++at)
          *reinterpret_cast<Four*>(target + (row + at) * stride + column) = Four{lines[0][at], lines[1][at], lines[2][at], lines[3][at]};
      }
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
        target[row * stride + column] = data[column * across + row];
    return {target, rows, columns, stride, 1};
  }
};

struct alignas(64) Panels {
  // Rows that lie a power of two apart would compete for the cache's sets.
  static constexpr int64_t kLeftStride = kPanelDepth + 16;
  float left[kBlockHeight * kLeftStride], right[kPanelDepth * kPanelWidth], turned[kBlockHeight * kFewRows];
};

inline void multiply(const Matrix& left, const Matrix& right, const Matrix& result, Panels& panels) {
  // Turning the few rows round is less work than turning all the columns.
  if (left.rows <= kFewRows && right.across != 1 && right.columns > kPanelWidth) {
    for (int64_t column = 0; column < right.columns; column += kBlockHeight) {
      Matrix columns = right.block(0, right.rows, column, kBlockHeight).transposed();
      Matrix turned{panels.turned, columns.rows, left.rows, left.rows, 1};
      multiply(columns, left.transposed(), turned, panels);
      turned.transposed().copied_to(result.data + column, result.down);
    }
    return;
  }
  for (int64_t depth = 0; depth < left.columns; depth += kPanelDepth)
    for (int64_t row = 0; row < left.rows; row += kBlockHeight) {
      Matrix block = left.block(row, kBlockHeight, depth, kPanelDepth);
      if (block.across != 1) block = block.copied_to(panels.left, Panels::kLeftStride);
      for (int64_t column = 0; column < right.columns; column += kPanelWidth) {
        Matrix panel = right.block(depth, kPanelDepth, column, kPanelWidth);
        if (panel.across != 1 || (block.rows > kFewRows && panel.down > kPanelWidth)) panel = panel.copied_to(panels.right, panel.columns);
        at::native::cpublas::brgemm(block.rows, panel.columns, block.columns, block.down, panel.down, result.down, depth > 0,
                                    block.data, panel.data, result.data + row * result.down + column, false);
      }
    }
}

struct Strided {
  void* data;
  c10::SmallVector<int64_t, 5> sizes, strides;
  int64_t offset;
};

// Each is a stack of matrices, under two axes.
inline void multiply_stacks(const Strided& left, const Strided& right, const Strided& result) {
  thread_local auto panels = std::make_unique_for_overwrite<Panels>();
  for (int64_t outer = 0; outer < result.sizes[0]; ++outer)
    for (int64_t inner = 0; inner < result.sizes[1]; ++inner) {
      auto matrix = [&](const Strided& stack) {
        const auto &sizes = stack.sizes, &strides = stack.strides;
        float* data = static_cast<float*>(stack.data) + stack.offset + outer * strides[0] + inner * strides[1];
        // The stride of an axis of one element means nothing, but the micro-kernel checks it.
        if (sizes[3] == 1) return Matrix{data, sizes[2], 1, strides[2], 1};
        if (sizes[2] == 1 && strides[3] == 1) return Matrix{data, 1, sizes[3], sizes[3], 1};
        return Matrix{data, sizes[2], sizes[3], strides[2], strides[3]};
      };
      multiply(matrix(left), matrix(right), matrix(result), *panels);
    }
}

}  // namespace deferfuse::cpu
