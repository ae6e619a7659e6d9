// Reverse-mode automatic differentiation, eager or traced. See docs/autodiff.md.
#pragma once

#include "gradpool/autodiff/context.h"
#include "gradpool/autodiff/control_flow.h"
#include "gradpool/autodiff/error.h"
#include "gradpool/autodiff/function.h"
#include "gradpool/autodiff/graph.h"
#include "gradpool/autodiff/layers.h"
#include "gradpool/autodiff/operation.h"
#include "gradpool/autodiff/ops.h"
#include "gradpool/autodiff/random.h"
#include "gradpool/autodiff/registry.h"
#include "gradpool/autodiff/tape.h"
#include "gradpool/autodiff/threads.h"
#include "gradpool/autodiff/training.h"
#include "gradpool/autodiff/transformer.h"
#include "gradpool/autodiff/value.h"
