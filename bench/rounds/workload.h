// What the workers send, and the weights that must come of it. workload.py is the same in Python.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace gradpool::bench {

// The fields are those of Job in job.py, which explains them.
struct Job {
  int workers;
  int64_t floats;
  int64_t tensors;
  int64_t table_rows;
  int64_t width;
  double lr;
  double initial_accumulator;
  std::string address;
  std::string transport;
  std::string compression;
  bool own_buffers;
};

// Writes the part of a worker's gradient that begins with its element `first`.
void FillGradient(int rank, int64_t first, std::span<float> part);

// The rows that a worker names in a sparse round: distinct, and in ascending order.
std::vector<int64_t> RowsOf(const Job& job, int rank, int64_t round);

// These throw unless the values are what `rounds` rounds must give. CheckRows takes the rows that
// the worker looked up in the last of them.
void CheckWeights(const Job& job, int64_t rounds, int64_t first, std::span<const float> part);
void CheckRows(const Job& job, int64_t rounds, int rank, std::span<const float> rows);

}  // namespace gradpool::bench
