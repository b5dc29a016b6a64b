// Trains on the app's own Vulkan device and from its own buffers, with no read-back in the frame.
//
//     cc train_vulkan.c $(pkg-config --cflags --libs nilgrad vulkan) -o train_vulkan
//     ./train_vulkan TRAINED.onnx [MODEL.onnx]
//
// The model needs one input of floats and one output, of any sizes. PyTorch's exporter and `nilgrad train` write such
// files. Without one, the program builds a small network.
#include <nilgrad_vulkan.h>

#include "app.h"

enum { ROWS = 128, BATCHES = 8, FRAMES = 200, FRAMES_IN_FLIGHT = 2 };

static void check(NilgradStatus status) {
    if (status != NILGRAD_OK) app_fail(nilgrad_last_error());
}

// Makes the app's device, and lends it to nilgrad.
static NilgradDevice *open_device(App *app) {
    VkPhysicalDeviceVulkan13Features features13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
    VkPhysicalDeviceVulkan12Features features12 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceVulkan11Features features11 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
    features11.pNext = &features12;
    features12.pNext = &features13;

    app_start(app, VK_API_VERSION_1_3);
    if (app->version >= VK_API_VERSION_1_3) {
        check(nilgrad_vulkan_choose_features(vkGetInstanceProcAddr, app->instance, app->gpu, &features11, &features12,
                                             &features13));
        app_open_device(app, &features11);
    } else {
        app_open_device(app, NULL);
    }

    NilgradVulkanDevice vulkan = {
        .get_instance_proc_addr = vkGetInstanceProcAddr,
        .instance = app->instance,
        .api_version = VK_API_VERSION_1_3,
        .physical_device = app->gpu,
        .device = app->device,
        .create_info = &app->device_info,
        .queue_family_index = app->queue_info.queueFamilyIndex,
        .queue_index = 0,
    };
    NilgradDevice *device;
    check(nilgrad_vulkan_adopt(&vulkan, &device));
    return device;
}

// Each batch is its rows of random inputs, and then their targets: products of neighbouring inputs.
static void fill_batches(float *values, size_t input_width, size_t output_width) {
    uint32_t random = 1;
    for (size_t batch = 0; batch < BATCHES; batch++) {
        const float *inputs = values;
        for (size_t at = 0; at < ROWS * input_width; at++) {
            random = random * 1664525 + 1013904223;
            *values++ = (float)(random >> 16) / 65536;
        }
        for (size_t row = 0; row < ROWS; row++) {
            const float *x = inputs + row * input_width;
            for (size_t at = 0; at < output_width; at++) *values++ = x[at % input_width] * x[(at + 1) % input_width];
        }
    }
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3) app_fail("usage: train_vulkan TRAINED.onnx [MODEL.onnx]");
    NilgradModel *model;
    if (argc == 3) {
        check(nilgrad_model_load(argv[2], &model));
    } else {
        check(nilgrad_model_from_recipe("mlp:32,32,inputs=3,outputs=2", 0, &model));
    }
    NilgradPorts *ports;
    check(nilgrad_model_ports(model, &ports));
    const size_t input_width = ports->inputs[ports->main_input].count;
    const size_t output_width = ports->outputs[0].count;
    nilgrad_ports_free(ports);

    // Once: the app's device, buffers and commands. A copy fills `batch`, as a renderer's shader would.
    App app;
    NilgradDevice *device = open_device(&app);
    const VkDeviceSize input_bytes = ROWS * input_width * sizeof(float);
    const VkDeviceSize target_bytes = ROWS * output_width * sizeof(float);
    AppBuffer batch = app_buffer(&app, input_bytes + target_bytes, APP_ON_DEVICE);
    AppBuffer all_batches = app_buffer(&app, BATCHES * batch.size, APP_MAPPED);
    AppBuffer losses = app_buffer(&app, FRAMES * sizeof(float), APP_MAPPED);
    fill_batches(all_batches.mapped, input_width, output_width);
    VkCommandBuffer fills[BATCHES];
    for (int number = 0; number < BATCHES; number++) {
        VkBufferCopy bytes = {.srcOffset = number * batch.size, .size = batch.size};
        fills[number] = app_record_copy(&app, all_batches.buffer, batch.buffer, bytes);
    }
    VkFence fences[FRAMES_IN_FLIGHT];
    VkFenceCreateInfo signalled = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO, .flags = VK_FENCE_CREATE_SIGNALED_BIT};
    for (int at = 0; at < FRAMES_IN_FLIGHT; at++) VK_CHECK(vkCreateFence(app.device, &signalled, NULL, &fences[at]));

    // Once: a trainer on that device, and a frame that works in those buffers.
    NilgradTrainer *trainer;
    check(nilgrad_trainer_new(device, model, "{\"loss\": \"mse\", \"batch\": 128, \"lr\": 0.01}", &trainer));
    NilgradBuffer *lent_batch, *lent_losses;
    check(nilgrad_vulkan_adopt_buffer(device, batch.buffer, batch.size, batch.usage, &lent_batch));
    check(nilgrad_vulkan_adopt_buffer(device, losses.buffer, losses.size, losses.usage, &lent_losses));
    NilgradFrame *frame;
    check(nilgrad_frame_new(device, &frame));
    check(nilgrad_frame_bind_trainer(frame, trainer));

    // Each frame: the app's own commands, and then a step. nilgrad puts the barriers between them.
    for (int number = 0; number < FRAMES; number++) {
        // As a swap chain would, this keeps the host from running far ahead.
        VkFence fence = fences[number % FRAMES_IN_FLIGHT];
        VK_CHECK(vkWaitForFences(app.device, 1, &fence, VK_TRUE, UINT64_MAX));
        VK_CHECK(vkResetFences(app.device, 1, &fence));
        app_submit(&app, fills[number % BATCHES], fence);

        NilgradRange inputs = {lent_batch, 0, input_bytes};
        NilgradRange targets = {lent_batch, input_bytes, target_bytes};
        NilgradRange loss = {lent_losses, number * sizeof(float), sizeof(float)};
        check(nilgrad_frame_input(frame, inputs, ROWS));
        check(nilgrad_frame_target(frame, targets));
        check(nilgrad_frame_step(frame));
        check(nilgrad_frame_copy(frame, NILGRAD_PART_LOSS, NULL, loss));
        check(nilgrad_frame_submit(frame));
    }

    VK_CHECK(vkQueueWaitIdle(app.queue));
    for (int number = 0; number < FRAMES; number++) {
        if (number == 0 || number % 25 == 24) printf("frame %d: loss %.8f\n", number + 1, losses.mapped[number]);
    }
    NilgradModel *trained;
    check(nilgrad_trainer_model(trainer, &trained));
    check(nilgrad_model_save(trained, argv[1]));

    // nilgrad's objects go first, in any order, and then the app's.
    nilgrad_model_free(model);
    nilgrad_model_free(trained);
    nilgrad_device_free(device);
    nilgrad_trainer_free(trainer);
    nilgrad_buffer_free(lent_batch);
    nilgrad_buffer_free(lent_losses);
    nilgrad_frame_free(frame);
    for (int at = 0; at < FRAMES_IN_FLIGHT; at++) vkDestroyFence(app.device, fences[at], NULL);
    app_destroy_buffer(&app, batch);
    app_destroy_buffer(&app, all_batches);
    app_destroy_buffer(&app, losses);
    app_stop(&app);
    return 0;
}
