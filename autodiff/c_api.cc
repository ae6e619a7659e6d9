#include "gradpool/autodiff/c_api.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <span>

#include "autodiff/fail.h"
#include "autodiff/graph/node.h"
#include "autodiff/types.h"
#include "base/text/text.h"
#include "gradpool/autodiff/graph.h"
#include "gradpool/autodiff/operation.h"
#include "gradpool/autodiff/threads.h"

namespace ad = gradpool::autodiff;

struct gp_value {
  gradpool::Gradient content;
};

struct gp_graph {
  // Shared, so that an operation which outlives its graph does no harm.
  std::shared_ptr<ad::TracingContext> context;
};

struct gp_operation {
  std::shared_ptr<ad::TracingContext> context;
  ad::Operation operation;
};

struct gp_function {
  ad::Function function;
};

namespace gradpool::autodiff {
namespace {

thread_local std::string last_error;

// Every function that can fail runs inside this, so that no exception reaches C.
gp_code Guarded(absl::FunctionRef<void()> body) noexcept {
  try {
    const absl::Status status = Try(body);
    if (!status.ok()) last_error = std::string(status.message());
    return static_cast<gp_code>(status.code());
  } catch (const std::bad_alloc&) {  // From making the message.
    last_error.clear();
    return GP_RESOURCE_EXHAUSTED;
  }
}

template <typename T>
T& Required(T* pointer, const char* what) {
  if (pointer == nullptr) Fail("%s is null", what);
  return *pointer;
}

std::string Text(const char* text) { return &Required(text, "a string"); }

template <typename T>
std::span<T> Array(T* items, size_t count) {
  return {count == 0 ? items : &Required(items, "an array"), count};
}

template <typename T, typename Convert = std::identity>
auto List(const T* items, size_t count, Convert convert = {}) {
  std::vector<std::decay_t<decltype(convert(*items))>> list;
  for (const T& item : Array(items, count)) list.push_back(convert(item));
  return list;
}

DType ToDType(gp_dtype dtype) {
  if (dtype < GP_FLOAT16 || dtype > GP_BOOL) Fail("%d is not a dtype", dtype);
  return static_cast<DType>(dtype);
}

Shape ToShape(gp_shape shape) {
  if (shape.rank < 0 || shape.rank > static_cast<int>(kMaxRank)) {
    Fail("the rank is %d, expected 0 to %d", shape.rank, kMaxRank);
  }
  const auto dims = Array(shape.dims, shape.rank);
  return {dims.begin(), dims.end()};
}

PartialShape ToPartialShape(gp_shape shape) {
  return shape.rank == -1 ? PartialShape() : ToShape(shape);
}

Tensor ToTensor(const gp_value* value) {
  return FromGradient(Required(value, "the value").content).tensor();
}

Function ToFunction(const gp_function* function) {
  return Required(function, "the function").function;
}

TracingContext& ContextOf(const gp_graph* graph) { return *Required(graph, "the graph").context; }

struct Free {
  void operator()(char* memory) const { std::free(memory); }
};
using CString = std::unique_ptr<char, Free>;

CString ToCString(const std::string& text) {
  CString copy(static_cast<char*>(std::malloc(text.size() + 1)));
  if (copy == nullptr) throw std::bad_alloc();
  std::copy_n(text.c_str(), text.size() + 1, copy.get());
  return copy;
}

// Gives the caller a new object of what `make` returns.
template <typename T, typename Make>
gp_code Create(T** result, Make make) {
  return Guarded([&] {
    T*& place = Required(result, "the place for the result");
    place = new T{make()};
  });
}

// Hands over all of them, which cannot fail.
template <typename Owner, typename T>
void Release(std::vector<Owner>& owners, std::span<T*> results) {
  std::ranges::transform(owners, results.begin(), [](Owner& owner) { return owner.release(); });
}

template <typename Make>
gp_code Set(gp_operation* operation, const char* name, Make make) {
  return Guarded(
      [&] { Required(operation, "the operation").operation.SetAttribute(Text(name), make()); });
}

Tensor NewTensor(DType dtype, const Shape& shape, std::span<const std::byte> bytes) {
  const size_t expected = OrThrow(ByteSize(dtype, shape));
  if (bytes.size() != expected) {
    Fail("got %d bytes for a tensor %s, expected %d", bytes.size(), ToString(Type{dtype, shape}),
         expected);
  }
  Tensor tensor = Tensor::Uninitialized(dtype, shape);
  std::ranges::transform(bytes, tensor.mutable_data(), [&](std::byte byte) {
    return dtype == DType::kBool ? std::min(byte, std::byte{1}) : byte;
  });
  return tensor;
}

gp_value_view ViewOf(const Gradient& content) {
  const auto* slices = std::get_if<IndexedSlices>(&content);
  const Tensor& tensor = slices ? slices->values : std::get<Tensor>(content);
  const Shape& shape = slices ? *slices->dense_shape : tensor.shape();
  const auto indices = slices ? slices->indices.values<int64_t>() : std::span<const int64_t>();
  return {.dtype = static_cast<gp_dtype>(tensor.dtype()),
          .shape = {static_cast<int>(shape.size()), shape.data()},
          .data = tensor.data(),
          .byte_size = tensor.byte_size(),
          .is_sparse = slices != nullptr,
          .indices = indices.data(),
          .num_indices = indices.size()};
}

Values FindAll(TracingContext& context, const char* const* names, size_t count) {
  Values values;
  for (const std::string& name : List(names, count, Text)) values.push_back(context.Find(name));
  return values;
}

}  // namespace

// C linkage ignores the namespace, so these are the functions of the header.
extern "C" {

const char* gp_last_error() { return last_error.c_str(); }

void gp_free(void* memory) { std::free(memory); }
void gp_value_delete(gp_value* value) { delete value; }
void gp_graph_delete(gp_graph* graph) { delete graph; }
void gp_operation_delete(gp_operation* operation) { delete operation; }
void gp_function_delete(gp_function* function) { delete function; }

gp_code gp_value_new_tensor(gp_dtype dtype, gp_shape shape, const void* data, size_t byte_size,
                            gp_value** value) {
  return Create(value, [&] {
    return NewTensor(ToDType(dtype), ToShape(shape),
                     Array(static_cast<const std::byte*>(data), byte_size));
  });
}

gp_code gp_value_new_slices(const gp_value* indices, const gp_value* rows, gp_shape dense_shape,
                            gp_value** value) {
  return Create(value, [&] {
    return Value(IndexedSlices{ToTensor(indices), ToTensor(rows), ToShape(dense_shape)}).slices();
  });
}

gp_code gp_value_get(const gp_value* value, gp_value_view* view) {
  return Guarded(
      [&] { Required(view, "the view") = ViewOf(Required(value, "the value").content); });
}

gp_code gp_set_threads(int threads) {
  return Guarded([&] { OrThrow(ad::SetThreads(threads)); });
}

gp_code gp_graph_new(gp_graph** graph) {
  return Create(graph, [] { return std::make_shared<TracingContext>(); });
}

gp_code gp_graph_serialize(const gp_graph* graph, void** bytes, size_t* size) {
  return Guarded([&] {
    void*& bytes_place = Required(bytes, "the place for the bytes");
    size_t& size_place = Required(size, "the place for the size");
    const std::string serialized = OrThrow(ContextOf(graph).graph().Serialize());
    bytes_place = ToCString(serialized).release();
    size_place = serialized.size();
  });
}

gp_code gp_graph_parse(const void* bytes, size_t size, gp_graph** graph) {
  return Create(graph, [&] {
    const auto text = Array(static_cast<const char*>(bytes), size);
    return std::make_shared<TracingContext>(OrThrow(Graph::Parse({text.data(), text.size()})));
  });
}

gp_code gp_graph_run(const gp_graph* graph, const char* const* feed_names,
                     const gp_value* const* feeds, size_t num_feeds, const char* const* fetches,
                     size_t num_fetches, gp_value** results) {
  return Guarded([&] {
    const auto places = Array(results, num_fetches);
    std::map<std::string, Gradient> by_name;
    for (const std::string& name : List(feed_names, num_feeds, Text)) {
      const gp_value& feed = Required(Array(feeds, num_feeds)[by_name.size()], "a feed");
      if (!by_name.emplace(name, feed.content).second) Fail("%s is fed twice", Quote(name));
    }
    std::vector<std::unique_ptr<gp_value>> values;
    const Graph& source = ContextOf(graph).graph();
    for (Gradient& fetched : OrThrow(source.Run(by_name, List(fetches, num_fetches, Text)))) {
      values.push_back(std::make_unique<gp_value>(gp_value{std::move(fetched)}));
    }
    Release(values, places);
  });
}

gp_code gp_graph_add_gradients(gp_graph* graph, const char* target, const char* const* sources,
                               size_t num_sources, bool keep_sparse, char** gradients) {
  return Guarded([&] {
    const auto places = Array(gradients, num_sources);
    TracingContext& context = ContextOf(graph);
    std::vector<CString> names;
    for (const Value& gradient : context.AddGradients(
             context.Find(Text(target)), FindAll(context, sources, num_sources), {keep_sparse})) {
      names.push_back(gradient ? ToCString(context.NameOf(gradient)) : nullptr);
    }
    Release(names, places);
  });
}

gp_code gp_operation_new(gp_graph* graph, const char* op, const char* device, const char* node_name,
                         gp_operation** operation) {
  return Create(operation, [&] {
    Operation built(ContextOf(graph));
    built.Reset(Text(op), device ? device : "").SetNodeName(node_name ? node_name : "");
    return gp_operation{graph->context, std::move(built)};
  });
}

gp_code gp_operation_add_input(gp_operation* operation, const char* output) {
  return gp_operation_add_input_list(operation, &output, 1);
}

gp_code gp_operation_add_input_list(gp_operation* operation, const char* const* outputs,
                                    size_t count) {
  return Guarded([&] {
    auto& [context, built] = Required(operation, "the operation");
    built.AddInputList(FindAll(*context, outputs, count));
  });
}

gp_code gp_operation_set_string(gp_operation* operation, const char* name, const char* value) {
  return Set(operation, name, [&] { return Text(value); });
}

gp_code gp_operation_set_int(gp_operation* operation, const char* name, int64_t value) {
  return Set(operation, name, [&] { return value; });
}

gp_code gp_operation_set_float(gp_operation* operation, const char* name, double value) {
  return Set(operation, name, [&] { return value; });
}

gp_code gp_operation_set_bool(gp_operation* operation, const char* name, bool value) {
  return Set(operation, name, [&] { return value; });
}

gp_code gp_operation_set_type(gp_operation* operation, const char* name, gp_dtype value) {
  return Set(operation, name, [&] { return ToDType(value); });
}

gp_code gp_operation_set_shape(gp_operation* operation, const char* name, gp_shape value) {
  return Set(operation, name, [&] { return ToPartialShape(value); });
}

gp_code gp_operation_set_tensor(gp_operation* operation, const char* name, const gp_value* value) {
  return Set(operation, name, [&] { return ToTensor(value); });
}

gp_code gp_operation_set_function(gp_operation* operation, const char* name,
                                  const gp_function* value) {
  return Set(operation, name, [&] { return ToFunction(value); });
}

gp_code gp_operation_set_function_name(gp_operation* operation, const char* name,
                                       const char* value) {
  return Set(operation, name, [&] { return Function::Named(Text(value)); });
}

gp_code gp_operation_set_string_list(gp_operation* operation, const char* name,
                                     const char* const* values, size_t count) {
  return Set(operation, name, [&] { return List(values, count, Text); });
}

gp_code gp_operation_set_int_list(gp_operation* operation, const char* name, const int64_t* values,
                                  size_t count) {
  return Set(operation, name, [&] { return List(values, count); });
}

gp_code gp_operation_set_float_list(gp_operation* operation, const char* name, const double* values,
                                    size_t count) {
  return Set(operation, name, [&] { return List(values, count); });
}

gp_code gp_operation_set_bool_list(gp_operation* operation, const char* name, const bool* values,
                                   size_t count) {
  return Set(operation, name, [&] { return List(values, count); });
}

gp_code gp_operation_set_type_list(gp_operation* operation, const char* name,
                                   const gp_dtype* values, size_t count) {
  return Set(operation, name, [&] { return List(values, count, ToDType); });
}

gp_code gp_operation_set_shape_list(gp_operation* operation, const char* name,
                                    const gp_shape* values, size_t count) {
  return Set(operation, name, [&] { return List(values, count, ToPartialShape); });
}

gp_code gp_operation_set_function_list(gp_operation* operation, const char* name,
                                       const gp_function* const* values, size_t count) {
  return Set(operation, name, [&] { return List(values, count, ToFunction); });
}

gp_code gp_operation_execute(const gp_operation* operation, char** node_name) {
  return Guarded([&] {
    const auto& [context, built] = Required(operation, "the operation");
    built.Execute();
    const std::string& name = context->graph().node_list().nodes().back().name;
    if (node_name != nullptr) *node_name = ToCString(name).release();
  });
}

gp_code gp_graph_to_function(const gp_graph* graph, const char* name, const char* const* inputs,
                             size_t num_inputs, const char* const* outputs, size_t num_outputs,
                             gp_function** function) {
  return Create(function, [&] {
    return OrThrow(ContextOf(graph).graph().ToFunction(Text(name), List(inputs, num_inputs, Text),
                                                       List(outputs, num_outputs, Text)));
  });
}

const char* gp_function_name(const gp_function* function) {
  return function == nullptr ? "" : function->function.name().c_str();
}

gp_code gp_function_rename(gp_function* function, const char* name) {
  return Guarded([&] {
    Function& renamed = Required(function, "the function").function;
    renamed = renamed.WithName(Text(name));
  });
}

gp_code gp_graph_add_function(gp_graph* graph, const gp_function* function,
                              const gp_function* gradient) {
  return Guarded([&] {
    FunctionLibrary& library = ContextOf(graph).functions();
    const Function added = ToFunction(function);
    OrThrow(gradient == nullptr ? library.Add(added) : library.Add(added, gradient->function));
  });
}

size_t gp_graph_num_functions(const gp_graph* graph) {
  return graph == nullptr ? 0 : graph->context->functions().size();
}

gp_code gp_graph_get_function(const gp_graph* graph, size_t index, gp_function** function) {
  return Create(function, [&] {
    const FunctionLibrary& library = ContextOf(graph).functions();
    if (index >= library.size()) Fail("there is no function %d of %d", index, library.size());
    return *library.Find(library.names()[index]);
  });
}

gp_code gp_graph_get_gradient(const gp_graph* graph, const char* function, gp_function** gradient) {
  return Guarded([&] {
    gp_function*& place = Required(gradient, "the place for the result");
    const std::optional<Function> found = ContextOf(graph).functions().Find(Text(function));
    if (!found) throw Error(absl::NotFoundError("the graph has no function " + Quote(function)));
    const std::optional<Function> attached = found->gradient();
    place = attached ? new gp_function{*attached} : nullptr;
  });
}

}  // extern "C"
}  // namespace gradpool::autodiff
