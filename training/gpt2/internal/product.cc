#include "tidegate/training/gpt2/internal/product.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "oneapi/dnnl/dnnl.h"

namespace tidegate::internal::gpt2 {
namespace {

// With fewer multiplications, a task is over before another thread has woken.
constexpr size_t kSmallestTile = size_t{1} << 21;
// Tiles start on cache lines.
constexpr size_t kCutUnit = 16;

void Cut(const Product& whole, size_t pieces, std::vector<Product>& tiles) {
  const size_t longer = std::max(whole.rows, whole.columns);
  const size_t at = longer * (pieces / 2) / pieces / kCutUnit * kCutUnit;
  if (at == 0 || whole.rows * whole.columns * whole.depth < 2 * kSmallestTile) {
    tiles.push_back(whole);
    return;
  }
  Product first = whole;
  Product second = whole;
  if (whole.rows == longer) {
    first.rows = at;
    second.rows -= at;
    second.left.data += at * (whole.left.transposed ? 1 : whole.left.stride);
    second.result += at * whole.stride;
  } else {
    first.columns = at;
    second.columns -= at;
    second.right.data += at * (whole.right.transposed ? whole.right.stride : 1);
    second.result += at;
  }
  Cut(first, pieces / 2, tiles);
  Cut(second, pieces - pieces / 2, tiles);
}

}  // namespace

void Multiply(const Product& product) {
  const auto& [left, right, result, stride, rows, columns, depth, scale, add] = product;
  const dnnl_status_t status = dnnl_sgemm(
      left.transposed ? 'T' : 'N', right.transposed ? 'T' : 'N', rows, columns, depth, scale,
      left.data, left.stride, right.data, right.stride, add ? 1.0f : 0.0f, result, stride);
  if (status == dnnl_success) return;
  // oneDNN found no memory to pack into. A kernel has no status to return, but this makes the
  // builder refuse the step and keep its state.
  for (size_t row = 0; row < rows; ++row) {
    std::fill_n(result + row * stride, columns, std::numeric_limits<float>::quiet_NaN());
  }
}

void Multiply(const KernelThreads& threads, std::initializer_list<Product> products) {
  const size_t pieces =
      threads.size() % products.size() == 0 ? threads.size() / products.size() : threads.size();
  std::vector<Product> tiles;
  for (const Product& product : products) Cut(product, pieces, tiles);
  threads.Run(tiles.size(), [&](size_t tile, size_t /*worker*/) { Multiply(tiles[tile]); });
}

}  // namespace tidegate::internal::gpt2
