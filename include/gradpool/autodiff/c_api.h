/* Graphs and functions for C99, and for any language that can call C.
 *
 * A call that returns gp_code gives GP_OK or says why not, and then has changed nothing and written
 * no result. Arguments are copied, so they can be deleted as soon as the call returns. A null
 * pointer is GP_INVALID_ARGUMENT unless it is allowed here, and an array of no items may be null.
 * A graph and its operations belong to one thread at a time, though any number may run it at once.
 *
 * A C program links the shared library: `pkg-config --cflags --libs gradpool`, or gradpool::c.
 *
 * An output of a node is named "node:1", and the first also just "node".
 */
#ifndef GRADPOOL_AUTODIFF_C_API_H_
#define GRADPOOL_AUTODIFF_C_API_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are gRPC's. */
typedef int gp_code;
enum {
  GP_OK = 0,
  GP_UNKNOWN = 2,
  GP_INVALID_ARGUMENT = 3,
  GP_NOT_FOUND = 5,
  GP_RESOURCE_EXHAUSTED = 8
};

/* The message of this thread's latest failure. It lasts until the next. */
const char* gp_last_error(void);

/* Frees a string or bytes that a call has given. As with every deletion here, null is allowed. */
void gp_free(void* memory);

/* How many threads one op may use, in the whole process: from 1, as at first, to 256. */
gp_code gp_set_threads(int threads);

typedef int gp_dtype;
enum { GP_FLOAT16 = 1, GP_BFLOAT16, GP_FLOAT32, GP_FLOAT64, GP_INT32, GP_INT64, GP_BOOL };

/* Where a shape may be partly unknown, -1 stands for an unknown rank or dimension. */
typedef struct gp_shape {
  int rank;
  const int64_t* dims;
} gp_shape;

/* ---- Values: tensors and IndexedSlices. They never change. ---- */

typedef struct gp_value gp_value;

gp_code gp_value_new_tensor(gp_dtype dtype, gp_shape shape, const void* data, size_t byte_size,
                            gp_value** value);
/* `indices` is an int64 vector, and `rows` has a row for each. */
gp_code gp_value_new_slices(const gp_value* indices, const gp_value* rows, gp_shape dense_shape,
                            gp_value** value);
void gp_value_delete(gp_value* value);

/* Its pointers last as long as the value. */
typedef struct gp_value_view {
  gp_dtype dtype;
  gp_shape shape;   /* For slices, that of the dense tensor. */
  const void* data; /* Row-major. For slices, a row for each index. */
  size_t byte_size;
  bool is_sparse;
  const int64_t* indices;
  size_t num_indices;
} gp_value_view;

gp_code gp_value_get(const gp_value* value, gp_value_view* view);

/* ---- Graphs ---- */

typedef struct gp_graph gp_graph;

gp_code gp_graph_new(gp_graph** graph);
void gp_graph_delete(gp_graph* graph);

/* A gradpool.v1.Graph message. Equal graphs give equal bytes. */
gp_code gp_graph_serialize(const gp_graph* graph, void** bytes, size_t* size);
gp_code gp_graph_parse(const void* bytes, size_t size, gp_graph** graph);

/* Writes a new value to `results` for each fetch. A RunCount node that is not fed gives the number
 * of the graph's earlier runs, from which MixKey makes a new key for a random op. */
gp_code gp_graph_run(const gp_graph* graph, const char* const* feed_names,
                     const gp_value* const* feeds, size_t num_feeds, const char* const* fetches,
                     size_t num_fetches, gp_value** results);

/* Adds the nodes for the gradient of the sum of `target`. For each source it writes to `gradients`
 * the name of an output, or null if no gradient reaches it. With `keep_sparse`, the gradient of a
 * table that a loop gathers from stays slices. */
gp_code gp_graph_add_gradients(gp_graph* graph, const char* target, const char* const* sources,
                               size_t num_sources, bool keep_sparse, char** gradients);

/* ---- Operations, which add nodes ---- */

typedef struct gp_operation gp_operation;

/* `device` may be null for the CPU, and `node_name` to name the node after the op. */
gp_code gp_operation_new(gp_graph* graph, const char* op, const char* device, const char* node_name,
                         gp_operation** operation);
void gp_operation_delete(gp_operation* operation);

gp_code gp_operation_add_input(gp_operation* operation, const char* output);
gp_code gp_operation_add_input_list(gp_operation* operation, const char* const* outputs,
                                    size_t count);

typedef struct gp_function gp_function;

gp_code gp_operation_set_string(gp_operation* operation, const char* name, const char* value);
gp_code gp_operation_set_int(gp_operation* operation, const char* name, int64_t value);
gp_code gp_operation_set_float(gp_operation* operation, const char* name, double value);
gp_code gp_operation_set_bool(gp_operation* operation, const char* name, bool value);
gp_code gp_operation_set_type(gp_operation* operation, const char* name, gp_dtype value);
gp_code gp_operation_set_shape(gp_operation* operation, const char* name, gp_shape value);
gp_code gp_operation_set_tensor(gp_operation* operation, const char* name, const gp_value* value);
/* The function joins the graph with the node. */
gp_code gp_operation_set_function(gp_operation* operation, const char* name,
                                  const gp_function* value);
/* For one that is in the graph. */
gp_code gp_operation_set_function_name(gp_operation* operation, const char* name,
                                       const char* value);
gp_code gp_operation_set_string_list(gp_operation* operation, const char* name,
                                     const char* const* values, size_t count);
gp_code gp_operation_set_int_list(gp_operation* operation, const char* name, const int64_t* values,
                                  size_t count);
gp_code gp_operation_set_float_list(gp_operation* operation, const char* name, const double* values,
                                    size_t count);
gp_code gp_operation_set_bool_list(gp_operation* operation, const char* name, const bool* values,
                                   size_t count);
gp_code gp_operation_set_type_list(gp_operation* operation, const char* name,
                                   const gp_dtype* values, size_t count);
gp_code gp_operation_set_shape_list(gp_operation* operation, const char* name,
                                    const gp_shape* values, size_t count);
gp_code gp_operation_set_function_list(gp_operation* operation, const char* name,
                                       const gp_function* const* values, size_t count);

/* Adds the node. Unless `node_name` is null it gets the node's name, which has a suffix if the one
 * asked for was taken. An attribute that was not set has its default in ops.h. One that the op does
 * not take is GP_INVALID_ARGUMENT here, and the message lists those that it takes. */
gp_code gp_operation_execute(const gp_operation* operation, char** node_name);

/* ---- Functions ---- */

/* The part of `graph` that computes `outputs` from `inputs`. */
gp_code gp_graph_to_function(const gp_graph* graph, const char* name, const char* const* inputs,
                             size_t num_inputs, const char* const* outputs, size_t num_outputs,
                             gp_function** function);
void gp_function_delete(gp_function* function);

/* It lasts until the function is renamed or deleted. Empty for a null function. */
const char* gp_function_name(const gp_function* function);
gp_code gp_function_rename(gp_function* function, const char* name);

/* Copies `function` into the graph, with `gradient` attached unless that is null. Adding what is
 * there already changes nothing, so two functions that were added apart can be linked later.
 * The gradient takes the function's arguments and then a gradient for each result, and gives one
 * for each argument. GP_INVALID_ARGUMENT if it has another signature, for a different function
 * under a name in use, and for a second gradient. */
gp_code gp_graph_add_function(gp_graph* graph, const gp_function* function,
                              const gp_function* gradient);

/* The graph's functions are numbered in order of name. A null graph has none. */
size_t gp_graph_num_functions(const gp_graph* graph);
gp_code gp_graph_get_function(const gp_graph* graph, size_t index, gp_function** function);
/* Writes null if the function of that name has no gradient attached. */
gp_code gp_graph_get_gradient(const gp_graph* graph, const char* function, gp_function** gradient);

#ifdef __cplusplus
}
#endif

#endif /* GRADPOOL_AUTODIFF_C_API_H_ */
