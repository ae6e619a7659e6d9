// The built-in ops, a list for each file that defines some. They are named here, and not left to
// register themselves, because a linker drops unreferenced files of a static library.
#pragma once

#include "autodiff/op.h"

namespace gradpool::autodiff {

OpList SourceOps();
OpList UnaryOps();
OpList BinaryOps();
OpList ReductionOps();
OpList MatrixOps();
OpList ArrayOps();
OpList SparseOps();
OpList SoftmaxOps();
OpList NormalizationOps();
OpList AttentionOps();
OpList RankingOps();
OpList RandomOps();
OpList ConvolutionOps();
OpList PoolingOps();
OpList CallOps();
OpList BranchOps();
OpList LoopOps();
OpList HistoryOps();

inline constexpr OpList (*kBuiltinOpLists[])() = {
    SourceOps,      UnaryOps,   BinaryOps,        ReductionOps, MatrixOps,  ArrayOps,
    SparseOps,      SoftmaxOps, NormalizationOps, AttentionOps, RankingOps, RandomOps,
    ConvolutionOps, PoolingOps, CallOps,          BranchOps,    LoopOps,    HistoryOps};

}  // namespace gradpool::autodiff
