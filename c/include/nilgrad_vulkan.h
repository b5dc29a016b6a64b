// nilgrad on an app's own Vulkan device, queue and buffers. The rules of nilgrad.h hold here too, and docs/c.md has
// those for ownership and synchronisation. A Vulkan handle is null or valid. Apple's systems lack these functions.
//
// Generated from c/src by c/tests/header.rs.

#ifndef NILGRAD_VULKAN_H
#define NILGRAD_VULKAN_H

#include <vulkan/vulkan_core.h>
#include "nilgrad.h"

// One of the app's buffers, which frames can copy from and to.
typedef struct NilgradBuffer NilgradBuffer;

// Collects commands for one submission to the app's queue. They take effect in order, and a call that fails records
// nothing. Recording never waits, and reads nothing back.
typedef struct NilgradFrame NilgradFrame;

// Carries one result at a time from a frame to the host, with no waiting. Reuse it: it keeps its buffer.
typedef struct NilgradReading NilgradReading;

// The app's device, and the queue that nilgrad may submit to.
typedef struct NilgradVulkanDevice {
  // nilgrad loads every Vulkan function through this one.
  PFN_vkGetInstanceProcAddr get_instance_proc_addr;
  VkInstance instance;
  // The apiVersion that the instance was created with: 1.1 or later.
  uint32_t api_version;
  VkPhysicalDevice physical_device;
  VkDevice device;
  // What the device was created with. nilgrad uses no feature that is not enabled in its chain, and reads it
  // only during the adoption.
  const VkDeviceCreateInfo *create_info;
  // The family must have graphics and compute.
  uint32_t queue_family_index;
  uint32_t queue_index;
  // Both NULL, or called before and after each use of the queue, on any thread. They must not call nilgrad.
  void (*lock_queue)(void *user_data);
  void (*unlock_queue)(void *user_data);
  void *user_data;
} NilgradVulkanDevice;

// Bytes of a NilgradBuffer, which hold the data of a call: floats, row after row with no padding.
typedef struct NilgradRange {
  const struct NilgradBuffer *buffer;
  // A multiple of 4.
  VkDeviceSize offset;
  VkDeviceSize size;
} NilgradRange;

// A result on the device. Some kinds take a name, which is otherwise NULL.
typedef uint32_t NilgradPart;

// The first output or, with a name, that output of a predictor.
#define NILGRAD_PART_OUTPUT 0

// One float.
#define NILGRAD_PART_LOSS 1

// The gradient of the named parameter or input.
#define NILGRAD_PART_GRADIENT 2

// The first input's gradient, with the setting "input_gradient".
#define NILGRAD_PART_INPUT_GRADIENT 3

// The named parameter.
#define NILGRAD_PART_PARAMETER 4

// All parameters, as a function from nilgrad_model_to_wgsl reads them in f32.
#define NILGRAD_PART_WEIGHTS 5

// For each row, the gradient of its first output value with respect to the input.
#define NILGRAD_PART_NORMALS 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Turns on, in the app's structs for vkCreateDevice, the features that nilgrad can use and the GPU has. It leaves
// all other fields alone. nilgrad needs none of them: subgroups are for speed, and f16 for mixed precision.
// The instance and the GPU must have Vulkan 1.3.
NilgradStatus nilgrad_vulkan_choose_features(PFN_vkGetInstanceProcAddr get_instance_proc_addr,
                                             VkInstance instance,
                                             VkPhysicalDevice physical_device,
                                             VkPhysicalDeviceVulkan11Features *features11,
                                             VkPhysicalDeviceVulkan12Features *features12,
                                             VkPhysicalDeviceVulkan13Features *features13);

// Runs nilgrad on the app's device. It never destroys the app's objects, which must outlive the result and all that
// is made from it. Freeing the last of those waits until the queue is idle.
NilgradStatus nilgrad_vulkan_adopt(const struct NilgradVulkanDevice *vulkan, NilgradDevice **result);

// Lets frames use a buffer of the adopted device, which has its memory bound. `size` and `usage` are those that it
// was created with. A source needs TRANSFER_SRC, and a destination TRANSFER_DST. nilgrad never clears, maps or
// destroys it. It must live until the frames that use it have run.
NilgradStatus nilgrad_vulkan_adopt_buffer(const NilgradDevice *device,
                                          VkBuffer buffer,
                                          VkDeviceSize size,
                                          VkBufferUsageFlags usage,
                                          struct NilgradBuffer **result);

// Frees nilgrad's record of the buffer, and leaves the VkBuffer to the app.
void nilgrad_buffer_free(struct NilgradBuffer *buffer);

// The storage buffer that training updates, and its size in bytes, for a function from nilgrad_model_to_wgsl to
// read. It is the trainer's, and only to be read. Commands see the weights as of the last frame submitted before them.
NilgradStatus nilgrad_vulkan_weight_buffer(const NilgradTrainer *trainer, VkBuffer *buffer, VkDeviceSize *size);

// An empty frame for an adopted device.
NilgradStatus nilgrad_frame_new(const NilgradDevice *device, struct NilgradFrame **result);

// Chooses what the following commands are for, in this and later submissions.
NilgradStatus nilgrad_frame_bind_trainer(const struct NilgradFrame *frame, const NilgradTrainer *trainer);

// Likewise.
NilgradStatus nilgrad_frame_bind_solver(const struct NilgradFrame *frame, const NilgradSolver *solver);

// Likewise.
NilgradStatus nilgrad_frame_bind_predictor(const struct NilgradFrame *frame, const NilgradPredictor *predictor);

// Starts a batch of up to "batch" rows, with the main input. The batch stays in place until the next one.
NilgradStatus nilgrad_frame_input(const struct NilgradFrame *frame, struct NilgradRange range, size_t rows);

// Gives one of the batch's further inputs.
NilgradStatus nilgrad_frame_named_input(const struct NilgradFrame *frame, const char *name, struct NilgradRange range);

// Uses only as many of the batch's rows as the uint32_t in the range says, which a shader may have written.
NilgradStatus nilgrad_frame_valid_rows(const struct NilgradFrame *frame, struct NilgradRange range);

// Gives the first output's targets or, with no "loss", the gradient of the app's loss with respect to it.
NilgradStatus nilgrad_frame_target(const struct NilgradFrame *frame, struct NilgradRange range);

// Gives each row's weight, with the setting "row_weights".
NilgradStatus nilgrad_frame_row_weights(const struct NilgradFrame *frame, struct NilgradRange range);

// Gives the gradient of the app's loss with respect to the normals.
NilgradStatus nilgrad_frame_normal_gradient(const struct NilgradFrame *frame, struct NilgradRange range);

// Computes the output, and any normals.
NilgradStatus nilgrad_frame_forward(const struct NilgradFrame *frame);

// Computes the loss and the gradients.
NilgradStatus nilgrad_frame_gradients(const struct NilgradFrame *frame);

// Updates a trainer's weights, and first computes the gradients if necessary.
NilgradStatus nilgrad_frame_step(const struct NilgradFrame *frame);

// Clears a trainer's momentum or Adam's means.
NilgradStatus nilgrad_frame_reset_optimizer(const struct NilgradFrame *frame);

// Replaces a parameter, or all weights, by the floats in the range.
NilgradStatus nilgrad_frame_write(const struct NilgradFrame *frame,
                                  NilgradPart part,
                                  const char *name,
                                  struct NilgradRange range);

// Copies a result into the range.
NilgradStatus nilgrad_frame_copy(const struct NilgradFrame *frame,
                                 NilgradPart part,
                                 const char *name,
                                 struct NilgradRange range);

// Sends a result to the host. The reading's last result must have been taken.
NilgradStatus nilgrad_frame_read(const struct NilgradFrame *frame,
                                 NilgradPart part,
                                 const char *name,
                                 const struct NilgradReading *reading);

// Submits the commands without waiting for them, and leaves the frame empty. They run after all that the app has
// submitted to the queue, and before all that it submits later: barriers on both sides are included.
NilgradStatus nilgrad_frame_submit(const struct NilgradFrame *frame);

// Commands that have not been submitted are dropped.
void nilgrad_frame_free(struct NilgradFrame *frame);

NilgradStatus nilgrad_reading_new(const NilgradDevice *device, struct NilgradReading **result);

// Takes the result, as one array, if its frame has run. Otherwise the result is NULL. It never waits.
NilgradStatus nilgrad_reading_poll(const struct NilgradReading *reading, NilgradArrays **result);

void nilgrad_reading_free(struct NilgradReading *reading);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NILGRAD_VULKAN_H */
