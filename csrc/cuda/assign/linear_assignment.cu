// A block solves one problem, whose shorter side gives the rows. Every column has a price, and a row always holds a
// column at which its cost plus the price is least.
//
// First come a few rounds of bids, which settle most rows at once. Each free row, a warp each, bids for its cheapest
// column, and the winner raises that column's price by the gap to its second cheapest. Then each row that is still free
// runs Dijkstra's search for the nearest free column, with the columns dealt out over the threads. Every step of a
// search settles a column, so the kernel ends whatever the costs are. The state lies in shared memory if it fits.
#include "common/assignment_sums.h"
#include "common/numeric.h"
#include "cuda/assign/linear_assignment.h"
#include "cuda/base/warp_tasks.cuh"

namespace mylib::cuda {
namespace {

constexpr int kMostThreads = 256, kBiddingRounds = 8, kNone = -1;
constexpr int kMostRows = 1 << 14;                         // the operator's limit on sizes allows no more
constexpr int64_t kSharedBudget = kMaxSharedBytes - 4096;  // the rest is for block_reduce

template <typename Total>
MYLIB_HOST_DEVICE int64_t state_bytes(int64_t rows, int64_t columns) {
  return round_up<int64_t>(columns * (2 * sizeof(Total) + 3 * sizeof(int)) + rows * 2 * sizeof(int), 16);
}

template <typename Cost>
struct Table {
  const Cost* costs;
  int rows, columns;
  int64_t row_stride, column_stride;

  __device__ Cost at(int row, int column) const { return costs[row * row_stride + column * column_stride]; }
};

// The two cheapest columns of a row.
struct Cheapest {
  double least, second;
  int column;
};

struct MergeCheapest {
  __device__ Cheapest operator()(Cheapest a, Cheapest b) const {
    const bool is_first = a.least < b.least || (a.least == b.least && a.column < b.column);
    return {lesser(a.least, b.least), lesser(greater(a.least, b.least), lesser(a.second, b.second)),
            is_first ? a.column : b.column};
  }
};

template <typename Total>
struct Reached {
  Total distance;
  int column, holder;
};

// Among the nearest columns a free one is preferred, since it ends the search.
struct Nearer {
  template <typename Total>
  __device__ Reached<Total> operator()(Reached<Total> a, Reached<Total> b) const {
    const bool wins_tie = a.holder < b.holder || (a.holder == b.holder && a.column < b.column);
    return a.distance < b.distance || (a.distance == b.distance && wins_tie) ? a : b;
  }
};

template <typename Cost, typename Total>
class Solver {
 public:
  __device__ Solver(const Table<Cost>& table, char* state)
      : table_(table),
        prices_(reinterpret_cast<Total*>(state)),
        distances_(prices_ + table.columns),
        holders_(reinterpret_cast<int*>(distances_ + table.columns)),
        came_from_(holders_ + table.columns),
        is_settled_(came_from_ + table.columns),
        held_(is_settled_ + table.columns),
        wanted_(held_ + table.rows) {}

  __device__ void solve(bool rows_are_targets, int targets, int64_t* matches) {
    for (int column : thread_stride(table_.columns)) prices_[column] = Total{}, holders_[column] = kNone;
    for (int row : thread_stride(table_.rows)) held_[row] = kNone;
    if constexpr (std::is_same_v<Total, double>) {
      for (int round = 0; round < kBiddingRounds && bid();) ++round;
    }
    __syncthreads();
    for (int row = 0; row < table_.rows; ++row) {
      if (held_[row] == kNone) search_from(row);
    }
    const int count = rows_are_targets ? table_.rows : table_.columns;
    const int* found = rows_are_targets ? held_ : holders_;
    for (int target : thread_stride(targets)) matches[target] = target < count ? found[target] : kNone;
  }

 private:
  // Roughly the highest bid wins, and the same one on each run. Any winner would be correct.
  static __device__ int key_of(double gap, int row) {
    return __float_as_int(fabsf(static_cast<float>(gap))) / kMostRows * kMostRows + (kMostRows - 1 - row);
  }

  // One round. Returns whether any row was free.
  __device__ bool bid() {
    double* gaps = distances_;
    int* best_bids = came_from_;
    for (int column : thread_stride(table_.columns)) best_bids[column] = kNone;
    __syncthreads();
    bool has_bid = false;
    for (int row = warp_index(); row < table_.rows; row += blockDim.x / kWarpSize) {
      int wanted = kNone;
      if (held_[row] == kNone) {
        double lowest = INFINITY;  // taken off first, so that a row of huge costs rounds no price away
        for (int column : lane_stride(table_.columns)) lowest = lesser<double>(lowest, table_.at(row, column));
        lowest = warp_reduce(lowest, [](double a, double b) { return lesser(a, b); });
        Cheapest best{INFINITY, INFINITY, table_.columns};
        for (int column : lane_stride(table_.columns)) {
          best = MergeCheapest{}(best, {(table_.at(row, column) - lowest) + prices_[column], INFINITY, column});
        }
        best = warp_reduce(best, MergeCheapest{});
        wanted = best.column, has_bid = true;
        if (lane_index() == 0) {
          // A huge gap, as to a cost that stands for "forbidden", would round the other costs away.
          const double gap = best.second - best.least;
          gaps[row] = gap <= 1024 * fabs(lowest) && gap <= 1e280 ? gap : 0;
          atomicMax(&best_bids[wanted], key_of(gaps[row], row));
        }
      }
      if (lane_index() == 0) wanted_[row] = wanted;
    }
    if (!__syncthreads_or(has_bid)) return false;
    for (int row : thread_stride(table_.rows)) {
      const int column = wanted_[row];
      if (column == kNone || best_bids[column] != key_of(gaps[row], row)) continue;
      if (holders_[column] != kNone) held_[holders_[column]] = kNone;
      holders_[column] = row, held_[row] = column;
      prices_[column] += gaps[row];
    }
    __syncthreads();
    return true;
  }

  __device__ void search_from(int start) {
    for (int column : thread_stride(table_.columns))
      distances_[column] = unreachable_sum<Total>(), is_settled_[column] = 0;
    Reached<Total> last{Total{}, kNone, start};
    Total held_cost{}, base{};
    while (true) {
      Reached<Total> nearest{unreachable_sum<Total>(), kNone, kNone};
      for (int column : thread_stride(table_.columns)) {
        if (column == last.column) is_settled_[column] = 1;
        if (is_settled_[column]) continue;
        // The row's costs are compared with each other first, so that a row of huge costs rounds no price away.
        const Total distance =
            (sum_of_cost<Total>(table_.at(last.holder, column)) - held_cost) + (prices_[column] + base);
        if (distance < distances_[column]) distances_[column] = distance, came_from_[column] = last.holder;
        nearest = Nearer{}(nearest, Reached<Total>{distances_[column], column, holders_[column]});
      }
      last = block_reduce(nearest, Nearer{});
      if (last.holder == kNone) break;
      held_cost = sum_of_cost<Total>(table_.at(last.holder, last.column));
      base = last.distance - prices_[last.column];
    }
    for (int column : thread_stride(table_.columns)) {
      if (is_settled_[column]) prices_[column] = prices_[column] + (last.distance - distances_[column]);
    }
    // Each column on the path goes to the row that reached it, and that row gives up the column before it.
    for (int column = last.column; threadIdx.x == 0 && column != kNone;) {
      const int row = came_from_[column], before = held_[row];
      holders_[column] = row, held_[row] = column;
      column = before;
    }
    __syncthreads();
  }

  const Table<Cost> table_;
  Total *prices_, *distances_;
  int *holders_, *came_from_, *is_settled_;  // of each column
  int *held_, *wanted_;                      // of each row
};

template <typename Cost>
__global__ void __launch_bounds__(kMostThreads, 1)
    solve_problems(AssignmentBatch batch, int64_t workspace_bytes, bool fits_shared) {
  for (int64_t problem : block_stride(batch.problems)) {
    const int64_t given = batch.counts ? batch.counts[problem] : batch.targets;
    assert(given >= 0 && given <= batch.targets && "linear_assignment: a count is out of range");
    const int count = static_cast<int>(given), queries = batch.queries;
    const Cost* costs = static_cast<const Cost*>(batch.costs) + problem * queries * batch.targets;
    bool is_extreme = false;
    for (int64_t i = threadIdx.x; i < given * queries; i += blockDim.x) is_extreme |= !is_ordinary_cost(costs[i]);

    const bool rows_are_targets = count <= queries;
    const Table<Cost> table = rows_are_targets ? Table<Cost>{costs, count, queries, queries, 1}
                                               : Table<Cost>{costs, queries, count, 1, queries};
    char* workspace = batch.workspace + problem * workspace_bytes;
    int64_t* matches = batch.matches + problem * batch.targets;
    // This barrier also keeps the problem before from sharing memory with this one.
    if (__syncthreads_or(is_extreme)) {
      Solver<Cost, GuardedSum>(table, workspace).solve(rows_are_targets, batch.targets, matches);
    } else {
      char* state = fits_shared ? dynamic_shared<char>() : workspace;
      Solver<Cost, double>(table, state).solve(rows_are_targets, batch.targets, matches);
    }
  }
}

}  // namespace

int64_t assignment_workspace_bytes(int queries, int targets) {
  return state_bytes<GuardedSum>(lesser(queries, targets), greater(queries, targets));
}

void launch_linear_assignment(Stream stream, const AssignmentBatch& batch) {
  const int columns = greater(batch.queries, batch.targets);
  const int64_t bytes = state_bytes<double>(lesser(batch.queries, batch.targets), columns);
  const bool fits_shared = bytes <= kSharedBudget;
  const int threads = lesser(kMostThreads, round_up(columns, kWarpSize));
  launch(batch.is_double ? solve_problems<double> : solve_problems<float>, stream,
         grid_for_blocks(stream, batch.problems, threads, fits_shared ? bytes : 0), batch,
         assignment_workspace_bytes(batch.queries, batch.targets), fits_shared);
}

}  // namespace mylib::cuda
