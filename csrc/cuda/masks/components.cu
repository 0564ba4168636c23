// connected_components as a forest of pixels, a thread for each.
//
// A pixel starts as the child of its left neighbour, and is joined to the row above wherever a new contact begins. Of
// two roots the later always goes under the earlier, so whatever the order of the threads, a component's root ends up
// as its first pixel. Counting the roots in order then gives the labels.
#include "cuda/masks/components.h"

#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

// One mask's forest. A root is its own parent, and only an atomic changes that. The parent of any other pixel is only
// ever replaced by an earlier pixel of its tree, so a thread that reads an old one merely takes longer.
struct Forest {
  int32_t* parents;

  __device__ int32_t root_of(int32_t pixel) const {
    volatile int32_t* live = parents;
    for (int32_t parent = live[pixel]; parent != pixel;) {
      const int32_t grandparent = live[parent];
      if (grandparent != parent) live[pixel] = grandparent;
      pixel = parent, parent = grandparent;
    }
    return pixel;
  }

  __device__ void join(int32_t a, int32_t b) const {
    for (a = root_of(a), b = root_of(b); a != b; a = root_of(a), b = root_of(b)) {
      const int32_t earlier = a < b ? a : b, later = a < b ? b : a;
      a = earlier, b = atomicCAS(parents + later, later, earlier);
      if (b == later) return;  // otherwise another thread has given it the parent b
    }
  }
};

struct Pixel {
  int64_t mask_start;
  int32_t index, x;  // within its mask, and its row

  __device__ Pixel(const Labelling& l, int64_t i)
      : mask_start(i - i % (l.height * l.width)), index(static_cast<int32_t>(i - mask_start)), x(index % l.width) {}
};

__host__ __device__ int64_t all_pixels(const Labelling& l) {
  return l.count * l.height * l.width;
}

// Until the last kernel, `areas` holds the parents and `labels` the roots.
__global__ void link_rows(Labelling l) {
  for (int64_t i : grid_stride(all_pixels(l))) {
    const Pixel pixel(l, i);
    l.areas[i] = pixel.index - (l.masks[i] && pixel.x > 0 && l.masks[i - 1]);
  }
}

__global__ void join_rows(Labelling l) {
  for (int64_t i : grid_stride(all_pixels(l))) {
    const Pixel pixel(l, i);
    if (!l.masks[i] || pixel.index < l.width) continue;
    const Forest forest{l.areas + pixel.mask_start};
    const uint8_t* up = l.masks + i - l.width;
    const int32_t above = pixel.index - l.width;
    const bool left = pixel.x > 0 && l.masks[i - 1], up_left = pixel.x > 0 && up[-1];
    if (*up) {
      if (!(left && up_left)) forest.join(pixel.index, above);
    } else if (l.corners_touch) {
      if (up_left && !left) forest.join(pixel.index, above - 1);
      if (pixel.x + 1 < l.width && up[1]) forest.join(pixel.index, above + 1);
    }
  }
}

// A run's length is where it ends less where it starts, so only those two pixels add to the area.
__global__ void measure(Labelling l) {
  for (int64_t i : grid_stride(all_pixels(l))) {
    const Pixel pixel(l, i);
    const int32_t root = l.labels[i] = l.masks[i] ? Forest{l.areas + pixel.mask_start}.root_of(pixel.index) : -1;
    l.numbers[i] = root == pixel.index;
    if (root < 0) continue;
    const bool starts = pixel.x == 0 || !l.masks[i - 1], ends = pixel.x + 1 == l.width || !l.masks[i + 1];
    const int32_t share = (ends ? pixel.x + 1 : 0) - (starts ? pixel.x : 0);
    if (share != 0) atomicAdd(l.sizes + pixel.mask_start + root, static_cast<uint32_t>(share));
  }
}

__global__ void write_components(Labelling l) {
  for (int64_t i : grid_stride(all_pixels(l))) {
    const int32_t root = l.labels[i];
    const int64_t at = Pixel(l, i).mask_start + root;
    l.labels[i] = root < 0 ? 0 : l.numbers[at];
    l.areas[i] = root < 0 ? 0 : static_cast<int32_t>(l.sizes[at]);
  }
}

}  // namespace

void launch_find_roots(Stream stream, const Labelling& labelling) {
  for (const auto kernel : {link_rows, join_rows, measure}) {
    launch(kernel, stream, grid_for_threads(stream, all_pixels(labelling)), labelling);
  }
}

void launch_write_components(Stream stream, const Labelling& labelling) {
  launch(write_components, stream, grid_for_threads(stream, all_pixels(labelling)), labelling);
}

}  // namespace mylib::cuda
