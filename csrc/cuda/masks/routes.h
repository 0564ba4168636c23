#pragma once

#include "common/route.h"
#include "cuda/base/maps.h"

namespace mylib::cuda {

// Where each pixel of each result comes from.
template <typename T>
struct RouteTables {
  int64_t results;
  int32_t height, width;

  // A table holds the taps of a result's rows, then those of its columns. There is one for all, or one for each.
  Taps<T>* taps;
  bool table_for_each;

  const Window* windows;  // outside which a result is 0; null if there are none
};

// A value is compared with the threshold, or else stored. Outside its window a mask is `background`.
template <typename T>
struct RouteDecision {
  enum Kind { kValues, kAbove, kAtLeast } kind;
  T threshold;
  bool background;
};

// Results are dense.
template <typename T>
struct RouteLaunchers {
  static void locate(Stream stream, const RouteTables<T>& tables, RouteAxis down, RouteAxis across);

  // Also writes the tables' windows, which are `windows`.
  static void locate_pasted(Stream stream, const RouteTables<T>& tables, Pasting pasting, const double* boxes,
                            Window* windows);

  // The part of its map that each window of a route reads.
  static void find_sources(Stream stream, const RouteTables<T>& tables, Window* sources);

  static void paint(Stream stream, const RouteTables<T>& tables, const Maps& maps, RouteDecision<T> decision,
                    const Maps& output);

  // [results, height, 2]: how many values of each row are above each level.
  static void count(Stream stream, const RouteTables<T>& tables, const Maps& maps, T upper, T lower, int32_t* counts);

  // Here a result is an image, and the maps are its classes.
  static void label(Stream stream, const RouteTables<T>& tables, const Maps& maps, int64_t* labels);

  // The gradient of each result's own map. `readers` is scratch: for each table, a span for each row and column of a
  // map.
  static void pull_back(Stream stream, const RouteTables<T>& tables, const Maps& grad, PixelSpan* readers,
                        const Maps& grad_maps);
};

}  // namespace mylib::cuda
