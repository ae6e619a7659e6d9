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

// A program that is older than one of these ops may register its own by that name, and must go on
// working. So list each new op here.
inline constexpr const char* kYieldingOps[] = {"ArgMax",           "AsMatrix",
                                               "Attention",        "AttentionGrad",
                                               "Categorical",      "CumSum",
                                               "Dropout",          "GeluGrad",
                                               "GreaterEqual",     "LayerNorm",
                                               "LayerNormGrad",    "LessEqual",
                                               "Linear",           "LogSoftmaxGrad",
                                               "MixKey",           "NotEqual",
                                               "Positions",        "PutAlongLike",
                                               "RandomNormalLike", "RandomUniformLike",
                                               "RmsNorm",          "RmsNormGrad",
                                               "SoftmaxGrad",      "SparseSoftmaxCrossEntropyGrad",
                                               "TakeAlong",        "TopK"};

}  // namespace gradpool::autodiff
