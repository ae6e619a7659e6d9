/* Uses graphs and functions as a C99 program would. It stops at the first check that fails. */
#include "gradpool/autodiff/c_api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == GP_OK)
#define INVALID(call, words) CHECK((call) == GP_INVALID_ARGUMENT && mentions(words))

static const gp_shape kScalar = {0, NULL};
static const gp_shape kAnyShape = {-1, NULL};

static void check(bool holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nthe last error was: %s\n", line, text, gp_last_error());
  exit(EXIT_FAILURE);
}

static bool mentions(const char* words) { return strstr(gp_last_error(), words) != NULL; }

static gp_graph* new_graph(void) {
  gp_graph* graph = NULL;
  OK(gp_graph_new(&graph));
  return graph;
}

/* Either input may be null. */
static gp_operation* start(gp_graph* graph, const char* op, const char* name, const char* first,
                           const char* second) {
  gp_operation* operation = NULL;
  OK(gp_operation_new(graph, op, "CPU", name, &operation));
  if (first != NULL) OK(gp_operation_add_input(operation, first));
  if (second != NULL) OK(gp_operation_add_input(operation, second));
  return operation;
}

static void finish(gp_operation* operation) {
  OK(gp_operation_execute(operation, NULL));
  gp_operation_delete(operation);
}

static void add_placeholder(gp_graph* graph, const char* name, gp_dtype dtype) {
  gp_operation* operation = start(graph, "Placeholder", name, NULL, NULL);
  OK(gp_operation_set_type(operation, "dtype", dtype));
  OK(gp_operation_set_shape(operation, "shape", kAnyShape));
  finish(operation);
}

static void add_call(gp_graph* graph, const char* name, const char* function, const char* input) {
  gp_operation* operation = start(graph, "Call", name, input, NULL);
  OK(gp_operation_set_function_name(operation, "function", function));
  finish(operation);
}

/* The function op(x), or with two parameters op(x, dy). Its graph is gone when it is returned. */
static gp_function* new_function(const char* name, const char* op, gp_dtype dtype, size_t arity) {
  const char* inputs[] = {"x", "dy"};
  const char* output = "result";
  gp_function* function = NULL;
  gp_graph* graph = new_graph();
  add_placeholder(graph, "x", dtype);
  add_placeholder(graph, "dy", dtype);
  finish(start(graph, op, output, "x", arity == 2 ? "dy" : NULL));
  OK(gp_graph_to_function(graph, name, inputs, arity, &output, 1, &function));
  gp_graph_delete(graph);
  return function;
}

/* Deletes `graph`, and gives what its bytes load as. */
static gp_graph* stored_and_loaded(gp_graph* graph) {
  void* bytes = NULL;
  size_t size = 0;
  OK(gp_graph_serialize(graph, &bytes, &size));
  gp_graph_delete(graph);
  INVALID(gp_graph_parse(bytes, size - 1, &graph), "not a gradpool.v1.Graph");
  OK(gp_graph_parse(bytes, size, &graph));
  gp_free(bytes);
  return graph;
}

/* Feeds "x" the scalar at `number`, and replaces it by the scalar that `fetch` gives. */
static void run(const gp_graph* graph, gp_dtype dtype, void* number, size_t size,
                const char* fetch) {
  const char* name = "x";
  gp_value* feed = NULL;
  gp_value* result = NULL;
  gp_value_view view;
  OK(gp_value_new_tensor(dtype, kScalar, number, size, &feed));
  OK(gp_graph_run(graph, &name, (const gp_value* const*)&feed, 1, &fetch, 1, &result));
  OK(gp_value_get(result, &view));
  CHECK(view.dtype == dtype && view.shape.rank == 0 && view.byte_size == size && !view.is_sparse);
  memcpy(number, view.data, size);
  gp_value_delete(result);
  gp_value_delete(feed);
}

static bool has_gradient(const gp_graph* graph, const char* function, const char* expected) {
  gp_function* gradient = NULL;
  OK(gp_graph_get_gradient(graph, function, &gradient));
  const bool matches = strcmp(gp_function_name(gradient), expected) == 0;
  gp_function_delete(gradient);
  return matches;
}

static void a_copied_function_negates_three(void) {
  gp_graph* host = new_graph();
  gp_function* negate = new_function("negate", "Neg", GP_INT32, 1);
  int32_t number = 3;
  OK(gp_graph_add_function(host, negate, NULL));
  OK(gp_function_rename(negate, "changed"));
  CHECK(strcmp(gp_function_name(negate), "changed") == 0);
  gp_function_delete(negate);

  add_placeholder(host, "x", GP_INT32);
  add_call(host, "y", "negate", "x");
  host = stored_and_loaded(host);
  run(host, GP_INT32, &number, sizeof number, "y:0");
  CHECK(number == -3);

  CHECK(gp_graph_num_functions(host) == 1);
  OK(gp_graph_get_function(host, 0, &negate));
  CHECK(strcmp(gp_function_name(negate), "negate") == 0);
  gp_function_delete(negate);
  gp_graph_delete(host);
}

static void differentiating_a_call_uses_the_attached_gradient(void) {
  gp_graph* host = new_graph();
  gp_function* negate = new_function("negate", "Neg", GP_FLOAT64, 1);
  gp_function* product = new_function("product", "Mul", GP_FLOAT64, 2);
  const char* sources[] = {"x", "unused"};
  char* gradients[2];
  double number = 5;
  OK(gp_graph_add_function(host, negate, product));
  add_placeholder(host, "x", GP_FLOAT64);
  add_placeholder(host, "unused", GP_FLOAT64);
  add_call(host, "y", "negate", "x");
  host = stored_and_loaded(host);

  OK(gp_graph_add_gradients(host, "y", sources, 2, false, gradients));
  CHECK(gradients[1] == NULL);
  run(host, GP_FLOAT64, &number, sizeof number, gradients[0]);
  CHECK(number == 5); /* x * 1, where the true gradient is -1. */

  gp_free(gradients[0]);
  gp_function_delete(product);
  gp_function_delete(negate);
  gp_graph_delete(host);
}

static void gradients_are_shared_and_linked_but_never_replaced(void) {
  gp_graph* host = new_graph();
  gp_function* functions[] = {
      new_function("f", "Neg", GP_FLOAT32, 1), new_function("g", "Exp", GP_FLOAT32, 1),
      new_function("first", "Mul", GP_FLOAT32, 2), new_function("second", "Add", GP_FLOAT32, 2),
      new_function("f", "Abs", GP_FLOAT32, 1)};
  const gp_function *f = functions[0], *g = functions[1], *first = functions[2];
  const gp_function *second = functions[3], *other_f = functions[4];
  void *before = NULL, *after = NULL;
  size_t size_before = 0, size_after = 0;

  OK(gp_graph_add_function(host, f, first));
  OK(gp_graph_add_function(host, g, NULL));
  CHECK(has_gradient(host, "g", ""));
  OK(gp_graph_add_function(host, g, first));
  CHECK(has_gradient(host, "f", "first") && has_gradient(host, "g", "first"));

  OK(gp_graph_serialize(host, &before, &size_before));
  OK(gp_graph_add_function(host, f, first));
  OK(gp_graph_add_function(host, f, NULL));
  INVALID(gp_graph_add_function(host, NULL, second), "the function is null");
  INVALID(gp_graph_add_function(host, other_f, NULL),
          "a different function is already named \"f\"");
  INVALID(gp_graph_add_function(host, f, second), "\"f\"");
  CHECK(mentions("\"first\"") && mentions("\"second\""));
  INVALID(gp_graph_add_function(host, second, g), "\"g\" cannot be the gradient of \"second\"");
  OK(gp_graph_serialize(host, &after, &size_after));
  CHECK(size_before == size_after && memcmp(before, after, size_before) == 0);

  gp_free(before);
  gp_free(after);
  for (size_t i = 0; i < sizeof functions / sizeof functions[0]; ++i) {
    gp_function_delete(functions[i]);
  }
  gp_graph_delete(host);
}

static void a_case_chooses_among_functions(void) {
  gp_graph* graph = new_graph();
  gp_function* branches[] = {new_function("negate", "Neg", GP_INT32, 1),
                             new_function("square", "Square", GP_INT32, 1)};
  const char* inputs[] = {"x", "x"};
  int32_t number = 7;
  add_placeholder(graph, "x", GP_INT32);
  gp_operation* operation = start(graph, "Case", "y", NULL, NULL);
  OK(gp_operation_add_input_list(operation, inputs, 2));
  OK(gp_operation_set_function_list(operation, "branches", (const gp_function* const*)branches, 2));
  gp_function_delete(branches[0]);
  gp_function_delete(branches[1]);
  finish(operation);
  run(graph, GP_INT32, &number, sizeof number, "y");
  CHECK(number == 49);
  gp_graph_delete(graph);
}

static void add_number(gp_graph* graph, const char* name, double number) {
  gp_value* value = NULL;
  gp_operation* operation = start(graph, "Const", name, NULL, NULL);
  OK(gp_value_new_tensor(GP_FLOAT64, kScalar, &number, sizeof number, &value));
  OK(gp_operation_set_tensor(operation, "value", value));
  gp_value_delete(value);
  finish(operation);
}

/* Gives `operation` the function, and deletes it. */
static void give_function(gp_operation* operation, const char* name, gp_function* function) {
  OK(gp_operation_set_function(operation, name, function));
  gp_function_delete(function);
}

/* Whether `target` and its gradient have these values at this "x". */
static bool has_value_and_slope(gp_graph* graph, const char* target, double x, double value,
                                double slope) {
  const char* source = "x";
  char* gradient = NULL;
  double got_value = x, got_slope = x;
  OK(gp_graph_add_gradients(graph, target, &source, 1, false, &gradient));
  run(graph, GP_FLOAT64, &got_value, sizeof x, target);
  run(graph, GP_FLOAT64, &got_slope, sizeof x, gradient);
  gp_free(gradient);
  return got_value == value && got_slope == slope;
}

static void an_if_runs_and_differentiates_one_branch(void) {
  gp_graph* graph = new_graph();
  add_placeholder(graph, "x", GP_FLOAT64);
  add_number(graph, "zero", 0);
  finish(start(graph, "Greater", "positive", "x", "zero"));
  gp_operation* operation = start(graph, "If", "y", "positive", "x");
  give_function(operation, "then_branch", new_function("root", "Sqrt", GP_FLOAT64, 1));
  give_function(operation, "else_branch", new_function("negate", "Neg", GP_FLOAT64, 1));
  finish(operation);
  graph = stored_and_loaded(graph);
  CHECK(has_value_and_slope(graph, "y", 4, 2, 0.25));
  CHECK(has_value_and_slope(graph, "y", -3, 3, -1));
  gp_graph_delete(graph);
}

static void a_while_squares_until_it_reaches_a_hundred(void) {
  const char *variable = "x", *small = "small";
  gp_function* condition = NULL;
  gp_graph* graph = new_graph();
  add_placeholder(graph, variable, GP_FLOAT64);
  add_number(graph, "hundred", 100);
  finish(start(graph, "Less", small, variable, "hundred"));
  OK(gp_graph_to_function(graph, "is_small", &variable, 1, &small, 1, &condition));
  gp_operation* operation = start(graph, "While", "y", variable, NULL);
  give_function(operation, "cond", condition);
  give_function(operation, "body", new_function("square", "Square", GP_FLOAT64, 1));
  finish(operation);
  graph = stored_and_loaded(graph);
  CHECK(has_value_and_slope(graph, "y", 2, 256, 8 * 128));
  CHECK(has_value_and_slope(graph, "y", 100, 100, 1));
  gp_graph_delete(graph);
}

static void slices_go_in_and_come_out(void) {
  const int64_t one = 1, three = 3, row = 2;
  const gp_shape of_one = {1, &one}, of_three = {1, &three};
  const float element = 4;
  const char* name = "table";
  char* gradient = NULL;
  gp_value *index = NULL, *rows = NULL, *table = NULL, *result = NULL;
  gp_value_view view;
  gp_graph* graph = new_graph();
  OK(gp_value_new_tensor(GP_INT64, of_one, &row, sizeof row, &index));
  OK(gp_value_new_tensor(GP_FLOAT32, of_one, &element, sizeof element, &rows));
  INVALID(gp_value_new_slices(index, rows, of_one, &table), "index 2 is not a row");
  OK(gp_value_new_slices(index, rows, of_three, &table));

  add_placeholder(graph, name, GP_FLOAT32);
  gp_operation* constant = start(graph, "Const", "index", NULL, NULL);
  OK(gp_operation_set_tensor(constant, "value", index));
  finish(constant);
  finish(start(graph, "Gather", NULL, name, "index"));
  finish(start(graph, "Square", NULL, "Gather", NULL));
  OK(gp_graph_add_gradients(graph, "Square", &name, 1, false, &gradient));
  OK(gp_graph_run(graph, &name, (const gp_value* const*)&table, 1, (const char* const*)&gradient, 1,
                  &result));
  OK(gp_value_get(result, &view));
  CHECK(view.is_sparse && view.shape.dims[0] == 3 && view.num_indices == 1);
  CHECK(view.indices[0] == row && *(const float*)view.data == 8);

  gp_free(gradient);
  gp_value_delete(result);
  gp_value_delete(table);
  gp_value_delete(rows);
  gp_value_delete(index);
  gp_graph_delete(graph);
}

/* Sum needs a list of int for "axes", and its error says which kind it got. */
static bool axes_are(const gp_operation* sum, const char* kind) {
  char expected[64];
  snprintf(expected, sizeof expected, "is of kind %s, expected", kind);
  return gp_operation_execute(sum, NULL) == GP_INVALID_ARGUMENT && mentions(expected);
}

static void each_setter_gives_its_kind_of_attribute(void) {
  const char* text = "text";
  const int64_t axis = 0;
  const double real = 0.5;
  const bool flag = true;
  const gp_dtype dtype = GP_BOOL;
  char* name = NULL;
  gp_graph* graph = new_graph();
  gp_function* function = new_function("f", "Neg", GP_INT32, 1);
  const gp_shape vector = {1, &axis};
  gp_operation* sum = start(graph, "Placeholder", "x", NULL, NULL);
  OK(gp_operation_set_type(sum, "dtype", GP_FLOAT32));
  OK(gp_operation_set_shape(sum, "shape", vector));
  finish(sum);

  sum = start(graph, "Sum", "x", "x", NULL);
  OK(gp_operation_set_bool(sum, "keep_dims", false));
  CHECK(!gp_operation_set_string(sum, "axes", text) && axes_are(sum, "string"));
  CHECK(!gp_operation_set_int(sum, "axes", axis) && axes_are(sum, "int"));
  CHECK(!gp_operation_set_float(sum, "axes", real) && axes_are(sum, "float"));
  CHECK(!gp_operation_set_function(sum, "axes", function) && axes_are(sum, "function"));
  CHECK(!gp_operation_set_string_list(sum, "axes", &text, 1) && axes_are(sum, "list of string"));
  CHECK(!gp_operation_set_float_list(sum, "axes", &real, 1) && axes_are(sum, "list of float"));
  CHECK(!gp_operation_set_bool_list(sum, "axes", &flag, 1) && axes_are(sum, "list of bool"));
  CHECK(!gp_operation_set_type_list(sum, "axes", &dtype, 1) && axes_are(sum, "list of type"));
  CHECK(!gp_operation_set_shape_list(sum, "axes", &vector, 1) && axes_are(sum, "list of shape"));
  OK(gp_operation_set_int_list(sum, "axes", &axis, 1));
  OK(gp_operation_execute(sum, &name));
  CHECK(strcmp(name, "x_1") == 0);

  gp_free(name);
  gp_function_delete(function);
  gp_graph_delete(graph);
  gp_operation_delete(sum);
}

static void attributes_have_defaults_and_a_misspelt_one_is_refused(void) {
  const int64_t axis = 0;
  double number = 3;
  gp_graph* graph = new_graph();
  add_placeholder(graph, "x", GP_FLOAT64);
  gp_operation* misspelt = start(graph, "Sum", "y", "x", NULL);
  OK(gp_operation_set_int_list(misspelt, "axis", &axis, 1));
  INVALID(gp_operation_execute(misspelt, NULL), "no attribute \"axis\"");
  CHECK(mentions("\"axes\", \"keep_dims\""));
  gp_operation_delete(misspelt);

  finish(start(graph, "Sum", "y", "x", NULL));
  run(graph, GP_FLOAT64, &number, sizeof number, "y");
  CHECK(number == 3);
  gp_graph_delete(graph);
}

static void bad_arguments_are_errors(void) {
  const int64_t negative = -2;
  const gp_shape bad_shape = {1, &negative};
  const char* missing = "missing";
  gp_graph* graph = new_graph();
  gp_operation* operation = NULL;
  gp_function* function = NULL;
  gp_value* value = NULL;
  OK(gp_set_threads(1));
  INVALID(gp_set_threads(0), "threads is 0");
  INVALID(gp_graph_new(NULL), "null");
  INVALID(gp_graph_add_function(NULL, NULL, NULL), "the graph is null");
  INVALID(gp_value_new_tensor(GP_INT32, kScalar, "abc", 3, &value), "got 3 bytes");
  INVALID(gp_value_new_tensor(GP_INT32, kScalar, NULL, 4, &value), "null");
  INVALID(gp_value_new_tensor(99, kScalar, NULL, 0, &value), "99 is not a dtype");
  INVALID(gp_value_new_tensor(GP_INT32, bad_shape, NULL, 0, &value), "negative");
  INVALID(gp_value_new_tensor(GP_INT32, kAnyShape, NULL, 0, &value), "the rank is -1");
  INVALID(gp_operation_new(graph, "Neg", "GPU", NULL, &operation), "\"GPU\"");
  CHECK(gp_operation_new(graph, "Nge", NULL, NULL, &operation) == GP_NOT_FOUND && mentions("Nge"));
  INVALID(gp_operation_set_int(NULL, "axis", 0), "the operation is null");
  INVALID(gp_graph_run(graph, NULL, NULL, 0, &missing, 1, &value), "no node \"missing\"");
  INVALID(gp_graph_get_function(graph, 0, &function), "no function 0");
  CHECK(gp_graph_get_gradient(graph, missing, &function) == GP_NOT_FOUND);
  CHECK(operation == NULL && function == NULL && value == NULL);
  gp_graph_delete(graph);
}

/* Normalizes x, lets it attend to itself, drops some out, and picks each row's largest. */
static void a_transformers_ops_run_and_draw_anew(void) {
  enum { kRows = 2, kWidth = 32, kSize = kRows * kWidth };
  const int64_t dims[] = {kRows, kWidth};
  const gp_shape matrix = {2, dims};
  const gp_shape vector = {1, dims + 1};
  const char* feed_names[] = {"x", "ones", "seed"};
  const char* fetches[] = {"attended", "dropped", "largest", "drawn", NULL};
  const int64_t seed = 7;
  double x[kSize], ones[kWidth], first_draw[kSize];
  gp_value* feeds[3];
  gp_value* results[5];
  gp_value_view views[5];
  char* gradient = NULL;
  gp_operation* operation = NULL;
  gp_graph* graph = new_graph();
  int i, run;

  add_placeholder(graph, "x", GP_FLOAT64);
  add_placeholder(graph, "ones", GP_FLOAT64);
  add_placeholder(graph, "seed", GP_INT64);
  operation = start(graph, "LayerNorm", "layer", "x", "ones");
  OK(gp_operation_add_input(operation, "ones"));
  OK(gp_operation_set_float(operation, "epsilon", 0));
  finish(operation);
  finish(start(graph, "RmsNorm", "rms", "x", "ones"));
  operation = start(graph, "Attention", "attended", "rms", "rms");
  OK(gp_operation_add_input(operation, "layer"));
  OK(gp_operation_set_int(operation, "heads", 4));
  OK(gp_operation_set_bool(operation, "causal", true));
  finish(operation);
  finish(start(graph, "RunCount", "runs", NULL, NULL));
  finish(start(graph, "MixKey", "key", "seed", "runs"));
  operation = start(graph, "Dropout", "dropped", "attended", "key");
  OK(gp_operation_set_float(operation, "rate", 0.5));
  finish(operation);
  finish(start(graph, "ArgMax", "largest", "x", NULL));
  finish(start(graph, "Categorical", "drawn", "x", "key"));
  OK(gp_graph_add_gradients(graph, "dropped", fetches, 1, false, &gradient));
  fetches[4] = gradient;
  graph = stored_and_loaded(graph);

  /* The layer norm of each row is -1, 1, -1, 1 and so on, to which it adds 1. */
  for (i = 0; i < kSize; ++i) x[i] = i % 2 * 128;
  for (i = 0; i < kWidth; ++i) ones[i] = 1;
  OK(gp_value_new_tensor(GP_FLOAT64, matrix, x, sizeof x, &feeds[0]));
  OK(gp_value_new_tensor(GP_FLOAT64, vector, ones, sizeof ones, &feeds[1]));
  OK(gp_value_new_tensor(GP_INT64, kScalar, &seed, sizeof seed, &feeds[2]));
  for (run = 0; run < 2; ++run) {
    int changed = 0;
    OK(gp_graph_run(graph, feed_names, (const gp_value* const*)feeds, 3, fetches, 5, results));
    for (i = 0; i < 5; ++i) OK(gp_value_get(results[i], &views[i]));
    for (i = 0; i < kSize; ++i) {
      const double attended = ((const double*)views[0].data)[i];
      const double factor = ((const double*)views[4].data)[i];
      CHECK(attended == i % 2 * 2);
      CHECK(((const double*)views[1].data)[i] == attended * factor);
      changed += run > 0 && factor != first_draw[i];
      first_draw[i] = factor;
    }
    CHECK(run == 0 || changed > 0);
    CHECK(((const int64_t*)views[2].data)[0] == 1);
    CHECK(((const int64_t*)views[3].data)[0] % 2 == 1);
    for (i = 0; i < 5; ++i) gp_value_delete(results[i]);
  }
  for (i = 0; i < 3; ++i) gp_value_delete(feeds[i]);
  gp_free(gradient);
  gp_graph_delete(graph);
}

int main(void) {
  a_copied_function_negates_three();
  differentiating_a_call_uses_the_attached_gradient();
  gradients_are_shared_and_linked_but_never_replaced();
  a_case_chooses_among_functions();
  an_if_runs_and_differentiates_one_branch();
  a_while_squares_until_it_reaches_a_hundred();
  slices_go_in_and_come_out();
  each_setter_gives_its_kind_of_attribute();
  attributes_have_defaults_and_a_misspelt_one_is_refused();
  a_transformers_ops_run_and_draw_anew();
  bad_arguments_are_errors();
  return EXIT_SUCCESS;
}
