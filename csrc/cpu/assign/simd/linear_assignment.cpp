// Shortest augmenting paths (Jonker and Volgenant), with columns in the lanes.
//
// The shorter side of a problem, usually the targets, is copied out as rows. Every column has a price, and a row always
// holds a column at which its cost plus the price is least. Each new row runs Dijkstra's search for the nearest free
// column. A step of the search passes once over one row's costs, and keeps only distances: which row led to a column is
// worked out afterwards, for the few columns on the path. Columns that are settled or are padding have an infinite
// price, so that the pass has no branch. Sums are made in double, and round alike on every instruction set.
#include "cpu/assign/simd/linear_assignment.h"

#include <algorithm>
#include <vector>

#include "common/assignment_sums.h"
#include "cpu/base/scratch.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/transpose.h"

namespace mylib::cpu {
namespace {

// A pass takes this many columns at a time, and keeps the least distance seen at each of these places.
constexpr int64_t kPlaces = 32;
constexpr int32_t kFree = -1;

template <typename Cost>
struct Table {
  const Cost* costs;
  int64_t rows, columns, stride;  // the stride is a multiple of kPlaces

  const Cost* row(int64_t index) const { return costs + index * stride; }
};

template <typename Cost, typename Sum>
class Solver {
 public:
  // Returns each column's row, or kFree.
  const std::vector<int32_t>& solve(const Table<Cost>& table) {
    table_ = table;
    prices_.assign(table.stride, Sum{});
    std::fill(prices_.begin() + table.columns, prices_.end(), unreachable_sum<Sum>());
    distances_.resize(table.stride);
    holders_.assign(table.stride, kFree);
    for (int32_t row = 0; row < table.rows; ++row) add(row);
    return holders_;
  }

 private:
  // A row that the search went through, and the column that was settled next.
  struct Step {
    int32_t row, column;
    Sum held_cost, base;  // the row's cost at its own column; the distance to the row, less that column's price
    Sum price, distance;  // of the settled column

    // The row's costs are compared with each other first, so that a row of huge costs rounds no price away.
    Sum distance_to(Cost cost, Sum at_price) const { return (sum_of_cost<Sum>(cost) - held_cost) + (at_price + base); }
  };

  template <bool kIsFirst>
  static C10_NOINLINE Sum relax(const Step step, const Cost* __restrict costs, const Sum* __restrict prices,
                                Sum* __restrict distances, int64_t count, Sum* __restrict least_at) {
    Sum least[kPlaces];
    std::fill_n(least, kPlaces, unreachable_sum<Sum>());
    for (int64_t first = 0; first < count; first += kPlaces) {
      for (int64_t place = 0; place < kPlaces; ++place) {
        const int64_t column = first + place;
        Sum distance = step.distance_to(costs[column], prices[column]);
        if constexpr (!kIsFirst) distance = lesser(distance, distances[column]);
        distances[column] = distance;
        least[place] = lesser(least[place], distance);
      }
    }
    std::copy_n(least, kPlaces, least_at);
    for (int64_t i = 0; i < 8; ++i)
      least[i] = lesser(lesser(least[i], least[i + 8]), lesser(least[i + 16], least[i + 24]));
    for (int64_t i = 0; i < 2; ++i)
      least[i] = lesser(lesser(least[i], least[i + 2]), lesser(least[i + 4], least[i + 6]));
    return lesser(least[0], least[1]);
  }

  // Among the nearest columns a free one is preferred, since it ends the search.
  int32_t nearest_column(Sum distance, const Sum* least_at) const {
    int64_t held = 0;
    for (int64_t place = 0; place < kPlaces; ++place) {
      if (!(least_at[place] == distance)) continue;
      for (int64_t column = place; column < table_.columns; column += kPlaces) {
        if (!(distances_[column] == distance)) continue;
        if (holders_[column] == kFree) return column;
        held = column;
      }
    }
    return held;
  }

  void add(int32_t start) {
    steps_.clear();
    Sum least_at[kPlaces];
    for (Step step{start, 0, Sum{}, Sum{}, Sum{}, Sum{}};;) {
      const auto pass = steps_.empty() ? relax<true> : relax<false>;
      step.distance = pass(step, table_.row(step.row), prices_.data(), distances_.data(), table_.stride, least_at);
      step.column = nearest_column(step.distance, least_at);
      step.price = prices_[step.column];
      steps_.push_back(step);
      step.row = holders_[step.column];
      if (step.row == kFree) break;
      prices_[step.column] = distances_[step.column] = unreachable_sum<Sum>();
      step.held_cost = sum_of_cost<Sum>(table_.row(step.row)[step.column]);
      step.base = step.distance - step.price;
    }
    for (const Step& step : steps_) prices_[step.column] = step.price + (steps_.back().distance - step.distance);
    // Each column on the path goes to the row that reached it, and that row gives up the column before it.
    for (int64_t at = steps_.size() - 1; at >= 0;) {
      const Step& settled = steps_[at];
      const auto reaches = [&](const Step& step) {
        return step.distance_to(table_.row(step.row)[settled.column], settled.price) == settled.distance;
      };
      const auto from = std::find_if(steps_.begin(), steps_.begin() + at, reaches);
      holders_[settled.column] = from->row;
      at = from - steps_.begin() - 1;
    }
  }

  Table<Cost> table_;
  std::vector<Sum> prices_, distances_;
  std::vector<int32_t> holders_;
  std::vector<Step> steps_;
};

// Writes the first `count` columns of a problem as rows, and perhaps a few more.
template <typename Cost>
void transpose(const Cost* costs, int64_t queries, int64_t targets, int64_t count, Cost* rows, int64_t stride) {
  constexpr int64_t kSide = kLanes<Cost>, kRowsAhead = 16;
  const int64_t width = std::min(round_up(count, kSide), targets);
  const auto copy_one = [&](int64_t query, int64_t target) {
    rows[target * stride + query] = costs[query * targets + target];
  };
  cover_with_squares<Cost>(
      queries,
      [&](int64_t query) {
        for (int64_t i = 0; i < kSide; ++i) prefetch(costs, (query + kRowsAhead + i) * targets, count);
        cover_with_squares<Cost>(
            width,
            [&](int64_t target) {
              transpose_square(costs + query * targets + target, targets, rows + target * stride + query, stride);
            },
            [&](int64_t target) {
              for (int64_t i = 0; i < kSide; ++i) copy_one(query + i, target);
            });
      },
      [&](int64_t query) {
        for (int64_t target = 0; target < count; ++target) copy_one(query, target);
      });
}

template <typename Cost>
bool is_ordinary(const Table<Cost>& table) {
  int extreme = 0;
  for (int64_t i = 0; i < table.rows * table.stride; ++i) extreme |= !is_ordinary_cost(table.costs[i]);
  return !extreme;
}

}  // namespace

template <Isa isa, typename Cost>
void LinearAssignmentKernels<isa, Cost>::solve(const AssignmentBatch<Cost>& batch, TaskQueue& queue) {
  Solver<Cost, double> plain;
  Solver<Cost, GuardedSum> guarded;
  Scratch<Cost> copy;
  int64_t capacity = 0;
  for (int64_t task; queue.next(task);) {
    const int64_t problem = batch.order[task], count = batch.counts[problem];
    const Cost* costs = batch.costs + problem * batch.queries * batch.targets;
    int64_t* matches = batch.matches + problem * batch.targets;
    std::fill_n(matches, batch.targets, -1);
    const int64_t rows = std::min(count, batch.queries), columns = std::max(count, batch.queries);
    if (rows == 0) continue;

    const int64_t stride = round_up(columns, kPlaces), needed = round_up(rows, kLanes<Cost>) * stride;
    if (needed > capacity) copy = Scratch<Cost>(capacity = needed);
    const bool rows_are_targets = count <= batch.queries;
    if (rows_are_targets) transpose(costs, batch.queries, batch.targets, count, copy.data(), stride);
    for (int64_t row = 0; row < rows; ++row) {
      if (!rows_are_targets) std::copy_n(costs + row * batch.targets, count, &copy[row * stride]);
      std::fill_n(copy.data() + row * stride + columns, stride - columns, Cost(0));
    }

    const Table<Cost> table{copy.data(), rows, columns, stride};
    const std::vector<int32_t>& holders = is_ordinary(table) ? plain.solve(table) : guarded.solve(table);
    for (int64_t column = 0; column < columns; ++column) {
      if (holders[column] == kFree) continue;
      matches[rows_are_targets ? holders[column] : column] = rows_are_targets ? column : holders[column];
    }
  }
}

template struct LinearAssignmentKernels<kIsa, float>;
template struct LinearAssignmentKernels<kIsa, double>;

}  // namespace mylib::cpu
