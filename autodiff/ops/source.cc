// Ops that read no elements, or hand them on unchanged.
#include "autodiff/builtin_ops.h"
#include "autodiff/ops/loops.h"
#include "autodiff/ops/rule.h"

namespace gradpool::autodiff {
namespace {

Types InferDeclared(const OpCall& call) {
  ExpectInputs(call, 0);
  const bool sparse = call.attributes.Find("sparse") && call.attributes.Get<bool>("sparse");
  const bool history = call.attributes.Find("history") && call.attributes.Get<bool>("history");
  Type type{call.attributes.Get<DType>("dtype")};
  if (call.attributes.Find("shape")) type.shape = call.attributes.Get<PartialShape>("shape");
  type.layout = sparse ? Layout::kSparse : history ? Layout::kHistory : Layout::kDense;
  return {type};
}

Op Placeholder() {
  return {.name = "Placeholder",
          .attributes = {{"dtype"}, {"shape"}, {"sparse"}},
          .infer = InferDeclared,
          .forward = [](const OpCall&, const Type&) -> Payload {
            Fail("a placeholder needs a tracing context");
          }};
}

// What OutlineOf becomes in a graph.
Op Outline() {
  return {.name = "Outline",
          .attributes = {{"dtype"}, {"shape"}},
          .infer = InferDeclared,
          .forward = [](const OpCall&, const Type& type) -> Payload {
            if (!IsFullyKnown(type.shape) || type.layout != Layout::kDense) {
              Fail("%s is not a tensor of known shape", ToString(type));
            }
            return Tensor::Outline(type.dtype, type.shape.dims());
          }};
}

Op Const() {
  return {.name = "Const",
          .attributes = {{"value"}},
          .infer = [](const OpCall& call) -> Types {
            ExpectInputs(call, 0);
            const auto& value = call.attributes.Get<Tensor>("value");
            if (value.is_outline()) Fail("the value has a shape but no elements");
            return {{value.dtype(), value.shape()}};
          },
          .forward = [](const OpCall& call, const Type&) -> Payload {
            return call.attributes.Get<Tensor>("value");
          }};
}

Op PassThrough(const char* name, GradientFactory gradient) {
  return {.name = name,
          .infer = [](const OpCall& call) -> Types {
            ExpectInputs(call, 1);
            return {call.inputs[0].type()};
          },
          .forward = [](const OpCall& call, const Type&) { return call.inputs[0].impl().payload; },
          .takes_any_layout = true,
          .gradient = std::move(gradient)};
}

Op CastOp() {
  return {.name = "Cast",
          .attributes = {{"to"}},
          .infer = [](const OpCall& call) -> Types {
            ExpectInputs(call, 1);
            return {{call.attributes.Get<DType>("to"), call.inputs[0].shape()}};
          },
          .forward = [](const OpCall& call, const Type& type) -> Payload {
            return call.inputs[0].tensor().Cast(type.dtype);
          },
          .gradient = Rule(kKeepInputShapes, [](const Backward& b) -> Values {
            return {Cast(b.dy(), b.kept_inputs[0].dtype())};
          })};
}

template <int kValue>
Op Filled(const char* name) {
  return {.name = name,
          .infer = InferAsInput<Accept::kAnything>,
          .forward = [](const OpCall&, const Type& type) -> Payload {
            return Tensor::Full(type.dtype, type.shape.dims(), kValue);
          },
          .first_outline = 0};
}

Op DimensionOp() {
  return {
      .name = "Dimension",
      .attributes = {{"axis"}},
      .infer = [](const OpCall& call) -> Types {
        ExpectInputs(call, 1);
        const auto axis = call.attributes.Get<int64_t>("axis");
        const PartialShape& shape = call.inputs[0].shape();
        if (shape.has_rank()) ResolveAxis(axis, shape.dims().size());
        return {{DType::kInt64, ScalarShape()}};
      },
      .forward = [](const OpCall& call, const Type&) -> Payload {
        const Shape& dims = call.inputs[0].shape().dims();
        return Tensor::Scalar(dims[ResolveAxis(call.attributes.Get<int64_t>("axis"), dims.size())]);
      },
      .first_outline = 0};
}

}  // namespace

OpList SourceOps() {
  const Formula as_given = [](const Backward& b) -> Values { return {b.request.upstream[0]}; };
  return {Placeholder(),
          Outline(),
          Const(),
          PassThrough("Identity", Rule(kKeepNothing, as_given)),
          PassThrough("StopGradient", NoGradient()),
          CastOp(),
          Filled<0>("ZerosLike"),
          Filled<1>("OnesLike"),
          DimensionOp()};
}

Value Identity(const Value& x) { return Apply("Identity", {x}); }
Value StopGradient(const Value& x) { return Apply("StopGradient", {x}); }
Value Cast(const Value& x, DType to) { return Apply("Cast", {x}, {{"to", to}}); }
Value ZerosLike(const Value& x) { return Apply("ZerosLike", {x}); }
Value OnesLike(const Value& x) { return Apply("OnesLike", {x}); }
Value Dimension(const Value& x, int64_t axis) { return Apply("Dimension", {x}, {{"axis", axis}}); }

Value ScalarLike(const Value& like, double number) {
  Tensor scalar = Tensor::Full(like.dtype(), {}, number);
  if (!IsFloat(like.dtype()) && scalar.item() != number) {
    Fail("%g cannot be combined with %s; Cast that first", number, ToString(like.type()));
  }
  return scalar;
}

}  // namespace gradpool::autodiff
