// nilgrad: neural-network gradients on any GPU. The manual is docs/c.md.
//
// - A pointer is NULL, or valid for what its type and its count say until the call returns. NULL is an error unless
//   a comment allows it. Texts are UTF-8.
// - A function that can fail returns a status, and nilgrad_last_error then names the cause.
// - What a function returns through a pointer to a pointer is NULL after a failure. Otherwise the app frees it once,
//   with the function of its type. Objects can be freed in any order, and freeing NULL does nothing.
// - Any thread can use any object. Calls on one object take turns.
//
// Generated from c/src by c/tests/header.rs.

#ifndef NILGRAD_H
#define NILGRAD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NILGRAD_VERSION "0.1.0"

// How a call ended. After a failure, nilgrad_last_error names the cause.
typedef enum NilgradStatus {
  NILGRAD_OK = 0,
  // A null pointer, a wrong size, shape or setting, bad data, or a call out of order.
  NILGRAD_ERROR_ARGUMENT = 1,
  // A file could not be read or written.
  NILGRAD_ERROR_IO = 2,
  // A model or a file is damaged, or uses something that nilgrad lacks.
  NILGRAD_ERROR_FORMAT = 3,
  // Something is larger than nilgrad or the device allows.
  NILGRAD_ERROR_LIMIT = 4,
  // The host or the device is out of memory.
  NILGRAD_ERROR_MEMORY = 5,
  // No device matches the choice, or the app's does not suit.
  NILGRAD_ERROR_NO_DEVICE = 6,
  // The device failed, or was lost.
  NILGRAD_ERROR_DEVICE = 7,
  // A bug in nilgrad. The object that the call worked on can then only be freed.
  NILGRAD_ERROR_INTERNAL = 8,
} NilgradStatus;

// Where gradients are computed: a GPU, or the CPU path.
typedef struct NilgradDevice NilgradDevice;

// A network and its weights. Changing it does not change what has been made from it.
typedef struct NilgradModel NilgradModel;

// A model compiled for inference.
typedef struct NilgradPredictor NilgradPredictor;

// A model compiled for its gradients.
typedef struct NilgradSolver NilgradSolver;

// A model being trained. Its weights and its optimizer stay on the device, and a step is only queued.
typedef struct NilgradTrainer NilgradTrainer;

// A text, or the contents of a file.
typedef struct NilgradBytes {
  // The bytes, and a NUL after them, so that a text is a C string.
  const char *data;
  // Their number, without that NUL.
  size_t size;
} NilgradBytes;

// Floats in row-major order. Class numbers and other integers are floats too. nilgrad copies the arrays that it is
// given, so they can be reused when the call returns.
typedef struct NilgradArray {
  // The input, output or parameter that it is for. It may be NULL if the model has only one such input or output.
  const char *name;
  const float *values;
  // The number of values, which must be the product of the shape.
  size_t count;
  // The length of each axis. In a batch, the first counts the rows.
  const size_t *shape;
  // The number of axes.
  size_t rank;
} NilgradArray;

// Arrays that nilgrad has returned, each with its name.
typedef struct NilgradArrays {
  const struct NilgradArray *items;
  size_t count;
} NilgradArrays;

// A model's forward pass as shader code.
typedef struct NilgradWgsl {
  // Declarations to put before or after the app's own.
  const char *source;
  // What the function's storage buffer must hold.
  const void *weights;
  // In bytes.
  size_t weights_size;
} NilgradWgsl;

// An input or an output of a model, at the model's present lengths.
typedef struct NilgradPort {
  const char *name;
  // The shape of one row, without the batch's axis. If it has no rows, the whole shape.
  const size_t *shape;
  // The number of those axes.
  size_t rank;
  // The product of that shape.
  size_t count;
  // Whether it has a row for each example. A graph's edges have none.
  bool has_rows;
} NilgradPort;

// A model's inputs and outputs, in the file's order.
typedef struct NilgradPorts {
  const struct NilgradPort *inputs;
  size_t input_count;
  // The number of the input that starts a batch in a frame: the first of floats that has rows.
  size_t main_input;
  const struct NilgradPort *outputs;
  size_t output_count;
} NilgradPorts;

// How far a trainer has come.
typedef struct NilgradProgress {
  // The steps taken, skipped ones included.
  uint64_t steps;
  // The steps that changed nothing, because their loss or gradient was not finite.
  uint64_t skipped_steps;
  // The first step whose loss was not finite, counting from 1, or 0 if there is none.
  uint64_t bad_step;
  // The rows with a finite loss since progress was last asked for.
  uint64_t rows;
  // Their mean loss, or NaN if there are none.
  double loss;
  // The rate of the last step.
  double learning_rate;
} NilgradProgress;

// How well a model does on some data.
typedef struct NilgradEvaluation {
  double loss;
  // A classifier's share of right answers, or else NaN.
  double accuracy;
  // A regression's coefficient of determination, or else NaN.
  double r_squared;
} NilgradEvaluation;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed, or "" if none has. The text is valid until the thread's next failure.
const char *nilgrad_last_error(void);

// The library's version. NILGRAD_VERSION is the header's, and the two must be the same.
const char *nilgrad_version(void);

void nilgrad_bytes_free(struct NilgradBytes *bytes);

// Finds the array of this name. It is part of `arrays`, and is not freed by itself.
enum NilgradStatus nilgrad_arrays_find(const struct NilgradArrays *arrays,
                                       const char *name,
                                       const struct NilgradArray **result);

void nilgrad_arrays_free(struct NilgradArrays *arrays);

// Opens a device. `name` is "auto" (a hardware GPU, or else the CPU path), "cpu", "gpu" (even a software one),
// "hardware", or an adapter's number or a part of its name.
enum NilgradStatus nilgrad_device_open(const char *name, struct NilgradDevice **result);

// The same device, but that it uses the kernels that `nilgrad tune` has found, and keeps compiled ones in the
// user's cache folder. Both are to be freed.
enum NilgradStatus nilgrad_device_with_cache(const struct NilgradDevice *device, struct NilgradDevice **result);

// A JSON object with the device's "name", "backend", "driver" and "class".
enum NilgradStatus nilgrad_device_info(const struct NilgradDevice *device, struct NilgradBytes **result);

// A JSON array with such an object for each of the machine's adapters, best first.
enum NilgradStatus nilgrad_adapters(struct NilgradBytes **result);

void nilgrad_device_free(struct NilgradDevice *device);

// Reads an ONNX file, and any side files of weights in its folder.
enum NilgradStatus nilgrad_model_load(const char *path, struct NilgradModel **result);

// Reads the `size` bytes of an ONNX file that has no side files.
enum NilgradStatus nilgrad_model_from_onnx(const void *data, size_t size, struct NilgradModel **result);

// Builds a recipe such as "mlp:64,64,inputs=2,outputs=3", with weights drawn from `seed`.
enum NilgradStatus nilgrad_model_from_recipe(const char *recipe, uint64_t seed, struct NilgradModel **result);

// Writes an ONNX file. A failure leaves an existing file as it was.
enum NilgradStatus nilgrad_model_save(const struct NilgradModel *model, const char *path);

// The bytes of a self-contained ONNX file.
enum NilgradStatus nilgrad_model_to_onnx(const struct NilgradModel *model, struct NilgradBytes **result);

// Writes the parameters and batch norm's statistics as safetensors.
enum NilgradStatus nilgrad_model_save_weights(const struct NilgradModel *model, const char *path);

// Replaces weights by those of such a file, or adds adapters from peft. A failure leaves the model as it was.
enum NilgradStatus nilgrad_model_load_weights(const struct NilgradModel *model, const char *path);

// What the model is made of, as a JSON object.
enum NilgradStatus nilgrad_model_summary(const struct NilgradModel *model, struct NilgradBytes **result);

// The parameters, in the file's order.
enum NilgradStatus nilgrad_model_parameters(const struct NilgradModel *model, struct NilgradArrays **result);

// Replaces the parameter that has the array's name, by finite values of the same shape.
enum NilgradStatus nilgrad_model_set_parameter(const struct NilgradModel *model, const struct NilgradArray *parameter);

// Sets a length that the file leaves open, such as a sequence's. A frame takes data of that length. Host arrays of
// other lengths still work, and are compiled for when they come.
enum NilgradStatus nilgrad_model_set_length(const struct NilgradModel *model, const char *name, size_t length);

// Exports the forward pass for one row as the WGSL function PREFIXforward, which reads its weights at `group` and
// `binding`. `normals` adds PREFIXnormal, and `half_weights` stores the weights in f16.
enum NilgradStatus nilgrad_model_to_wgsl(const struct NilgradModel *model,
                                         const char *prefix,
                                         uint32_t group,
                                         uint32_t binding,
                                         bool normals,
                                         bool half_weights,
                                         struct NilgradWgsl **result);

void nilgrad_wgsl_free(struct NilgradWgsl *wgsl);

void nilgrad_model_free(struct NilgradModel *model);

// The model's inputs and outputs.
enum NilgradStatus nilgrad_model_ports(const struct NilgradModel *model, struct NilgradPorts **result);

void nilgrad_ports_free(struct NilgradPorts *ports);

// Compiles a trainer. `settings` is a JSON object, such as {"loss": "mse", "batch": 256, "lr": 0.01}. With no
// "loss", a target is the gradient of the app's own loss with respect to the output.
enum NilgradStatus nilgrad_trainer_new(const struct NilgradDevice *device,
                                       const struct NilgradModel *model,
                                       const char *settings,
                                       struct NilgradTrainer **result);

// Queues a step on a batch from the host.
enum NilgradStatus nilgrad_trainer_step(const struct NilgradTrainer *trainer,
                                        const struct NilgradArray *inputs,
                                        size_t input_count,
                                        const struct NilgradArray *targets,
                                        size_t target_count);

// Queues a batch's gradients, which the next step applies with its own. It needs the setting "accumulate".
enum NilgradStatus nilgrad_trainer_accumulate(const struct NilgradTrainer *trainer,
                                              const struct NilgradArray *inputs,
                                              size_t input_count,
                                              const struct NilgradArray *targets,
                                              size_t target_count);

// Keeps a data set for the next two functions: on the device, if it fits.
enum NilgradStatus nilgrad_trainer_load_data(const struct NilgradTrainer *trainer,
                                             const struct NilgradArray *inputs,
                                             size_t input_count,
                                             const struct NilgradArray *targets,
                                             size_t target_count);

// Queues a step on the rows of the loaded data that have these numbers.
enum NilgradStatus nilgrad_trainer_step_on(const struct NilgradTrainer *trainer, const size_t *rows, size_t row_count);

// Queues a step on rows of the loaded data that are drawn at random. Give each step a seed of its own.
enum NilgradStatus nilgrad_trainer_step_on_sample(const struct NilgradTrainer *trainer,
                                                  size_t row_count,
                                                  uint64_t seed);

// Waits for the queued steps, and reports on them.
enum NilgradStatus nilgrad_trainer_progress(const struct NilgradTrainer *trainer, struct NilgradProgress *result);

// Measures the present weights on data of any size.
enum NilgradStatus nilgrad_trainer_evaluate(const struct NilgradTrainer *trainer,
                                            const struct NilgradArray *inputs,
                                            size_t input_count,
                                            const struct NilgradArray *targets,
                                            size_t target_count,
                                            struct NilgradEvaluation *result);

// Replaces the rate for the steps that are queued or recorded from now on.
enum NilgradStatus nilgrad_trainer_set_learning_rate(const struct NilgradTrainer *trainer, double learning_rate);

// Gives the trained parameter that has the array's name, and its average, new values.
enum NilgradStatus nilgrad_trainer_set_parameter(const struct NilgradTrainer *trainer,
                                                 const struct NilgradArray *parameter);

// Forgets the momentum, Adam's means and any gradients that have been added up.
enum NilgradStatus nilgrad_trainer_reset_optimizer(const struct NilgradTrainer *trainer);

// A predictor for `batch` rows at once, which reads the weights that this trainer updates, with no copy. With
// `averaged` it reads their average, which needs the setting "average".
enum NilgradStatus nilgrad_trainer_predictor(const struct NilgradTrainer *trainer,
                                             size_t batch,
                                             bool averaged,
                                             struct NilgradPredictor **result);

// The model with the present weights, or with their average if one is kept.
enum NilgradStatus nilgrad_trainer_model(const struct NilgradTrainer *trainer, struct NilgradModel **result);

// Saves the trained weights, the optimizer's state and the count of steps, with a text of the app's own.
enum NilgradStatus nilgrad_trainer_save_checkpoint(const struct NilgradTrainer *trainer,
                                                   const char *path,
                                                   const char *notes);

// Goes back to a checkpoint of the same model and settings. The result is its notes. A failure leaves the trainer
// as it was.
enum NilgradStatus nilgrad_trainer_load_checkpoint(const struct NilgradTrainer *trainer,
                                                   const char *path,
                                                   struct NilgradBytes **result);

void nilgrad_trainer_free(struct NilgradTrainer *trainer);

// Compiles a predictor. `settings` is a JSON object, such as {"batch": 256}. Larger inputs are run in pieces.
enum NilgradStatus nilgrad_predictor_new(const struct NilgradDevice *device,
                                         const struct NilgradModel *model,
                                         const char *settings,
                                         struct NilgradPredictor **result);

// Every output for these inputs, in the model's order.
enum NilgradStatus nilgrad_predictor_predict(const struct NilgradPredictor *predictor,
                                             const struct NilgradArray *inputs,
                                             size_t input_count,
                                             struct NilgradArrays **result);

// One array, "normals": for each row, the gradient of its first output value with respect to the input. It needs
// the setting "normals".
enum NilgradStatus nilgrad_predictor_normals(const struct NilgradPredictor *predictor,
                                             const struct NilgradArray *inputs,
                                             size_t input_count,
                                             struct NilgradArrays **result);

void nilgrad_predictor_free(struct NilgradPredictor *predictor);

// Compiles a solver. `settings` is a JSON object, such as {"loss": "mse", "input_gradient": true}. With no "loss",
// a target is the gradient of the app's own loss with respect to the output.
enum NilgradStatus nilgrad_solver_new(const struct NilgradDevice *device,
                                      const struct NilgradModel *model,
                                      const char *settings,
                                      struct NilgradSolver **result);

// A batch's loss, and each gradient under the name of its parameter or input.
enum NilgradStatus nilgrad_solver_gradients(const struct NilgradSolver *solver,
                                            const struct NilgradArray *inputs,
                                            size_t input_count,
                                            const struct NilgradArray *targets,
                                            size_t target_count,
                                            float *loss,
                                            struct NilgradArrays **result);

// Compares a batch's loss and gradients with the CPU's in f64. The result has the errors, as a JSON object.
enum NilgradStatus nilgrad_solver_check(const struct NilgradSolver *solver,
                                        const struct NilgradArray *inputs,
                                        size_t input_count,
                                        const struct NilgradArray *targets,
                                        size_t target_count,
                                        bool *passed,
                                        struct NilgradBytes **result);

// Gives the parameter that has the array's name new values, for this solver alone.
enum NilgradStatus nilgrad_solver_set_parameter(const struct NilgradSolver *solver,
                                                const struct NilgradArray *parameter);

void nilgrad_solver_free(struct NilgradSolver *solver);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NILGRAD_H */
