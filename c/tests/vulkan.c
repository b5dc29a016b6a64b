// The functions of nilgrad_vulkan.h. The argument is a model with several inputs, or else --hazard.
#include <nilgrad_vulkan.h>
#include <pthread.h>

#include "../examples/app.h"
#include "expect.h"

enum { FLOAT_COUNT = 64 };

static App app;
static NilgradModel *model;
static NilgradDevice *device;
static NilgradFrame *frame;
// The batch at the start, and then room for results.
static AppBuffer shared;
static NilgradBuffer *lent;

static NilgradRange floats(size_t first, size_t count) {
    return (NilgradRange){lent, first * sizeof(float), count * sizeof(float)};
}

typedef struct Lock {
    pthread_mutex_t mutex;
    bool is_held;
    int uses;
} Lock;

static Lock queue_lock = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static void lock(void *user_data) {
    Lock *state = user_data;
    pthread_mutex_lock(&state->mutex);
    state->is_held = true;
    state->uses++;
}

static void unlock(void *user_data) {
    Lock *state = user_data;
    EXPECT(state->is_held);
    state->is_held = false;
    pthread_mutex_unlock(&state->mutex);
}

static NilgradVulkanDevice described(void) {
    return (NilgradVulkanDevice){
        .get_instance_proc_addr = vkGetInstanceProcAddr,
        .instance = app.instance,
        .api_version = app.version,
        .physical_device = app.gpu,
        .device = app.device,
        .create_info = &app.device_info,
        .queue_family_index = app.queue_info.queueFamilyIndex,
        .lock_queue = lock,
        .unlock_queue = unlock,
        .user_data = &queue_lock,
    };
}

static void adopt(void) {
    shared = app_buffer(&app, FLOAT_COUNT * sizeof(float), APP_MAPPED);
    for (int at = 0; at < FLOAT_COUNT; at++) shared.mapped[at] = 7;
    memcpy(shared.mapped, X, sizeof X);
    memcpy(shared.mapped + 4, Y, sizeof Y);
    NilgradVulkanDevice vulkan = described();
    OK(nilgrad_vulkan_adopt(&vulkan, &device));
    OK(nilgrad_vulkan_adopt_buffer(device, shared.buffer, shared.size, shared.usage, &lent));
    OK(nilgrad_frame_new(device, &frame));
}

// The last free waits for the queue, under its lock. The app's objects are then still its own.
static void give_back(void) {
    nilgrad_device_free(device);
    nilgrad_frame_free(frame);
    int uses = queue_lock.uses;
    nilgrad_buffer_free(lent);
    EXPECT(queue_lock.uses > uses && !queue_lock.is_held);
    EXPECT(same_bits(shared.mapped, X, 4) && shared.mapped[FLOAT_COUNT - 1] == 7);
    app_destroy_buffer(&app, shared);
}

static void run_frame(void) {
    int uses = queue_lock.uses;
    OK(nilgrad_frame_submit(frame));
    EXPECT(queue_lock.uses == uses + 1 && !queue_lock.is_held);
    VK_CHECK(vkQueueWaitIdle(app.queue));
}

static void record_batch(void) {
    OK(nilgrad_frame_input(frame, floats(0, 4), 2));
    OK(nilgrad_frame_target(frame, floats(4, 2)));
}

static void a_solver_gives_its_results_to_buffers_and_readings(const char *settings) {
    NilgradSolver *solver;
    NilgradReading *reading;
    NilgradArrays *arrived;
    OK(nilgrad_solver_new(device, model, settings, &solver));
    OK(nilgrad_reading_new(device, &reading));
    OK(nilgrad_frame_bind_solver(frame, solver));
    nilgrad_solver_free(solver);
    record_batch();
    OK(nilgrad_frame_gradients(frame));
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_GRADIENT, "fc2.weight", floats(8, 2)));
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_INPUT_GRADIENT, NULL, floats(10, 4)));
    OK(nilgrad_frame_read(frame, NILGRAD_PART_LOSS, NULL, reading));
    OK(nilgrad_reading_poll(reading, &arrived));
    EXPECT(arrived == NULL);
    run_frame();
    EXPECT(same_bits(shared.mapped + 8, FLOATS(9, 9, 4.5f, 9, 1.5f), 5));
    OK(nilgrad_reading_poll(reading, &arrived));
    EXPECT(arrived && arrived->items[0].count == 1 && arrived->items[0].values[0] == 11.25f);
    nilgrad_arrays_free(arrived);
    nilgrad_reading_free(reading);
}

static void rows_are_counted_and_weighted(void) {
    NilgradSolver *solver;
    OK(nilgrad_solver_new(device, model, "{\"loss\": \"mse\", \"batch\": 2, \"row_weights\": true}", &solver));
    OK(nilgrad_frame_bind_solver(frame, solver));
    memcpy(shared.mapped + 8, &(uint32_t){1}, 4);
    memcpy(shared.mapped + 9, FLOATS(2, 1), 8);
    record_batch();
    OK(nilgrad_frame_valid_rows(frame, floats(8, 1)));
    OK(nilgrad_frame_row_weights(frame, floats(9, 2)));
    OK(nilgrad_frame_gradients(frame));
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_LOSS, NULL, floats(11, 1)));
    run_frame();
    EXPECT(shared.mapped[11] == 2 * 4.5f * 4.5f);
    nilgrad_solver_free(solver);
}

static void a_predictor_takes_new_weights(void) {
    NilgradPredictor *predictor;
    OK(nilgrad_predictor_new(device, model, "{\"batch\": 2, \"normals\": true}", &predictor));
    OK(nilgrad_frame_bind_predictor(frame, predictor));
    OK(nilgrad_frame_write(frame, NILGRAD_PART_PARAMETER, "fc2.bias", floats(1, 1)));
    OK(nilgrad_frame_input(frame, floats(0, 4), 2));
    OK(nilgrad_frame_forward(frame));
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_OUTPUT, NULL, floats(8, 2)));
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_NORMALS, NULL, floats(10, 4)));
    run_frame();
    EXPECT(same_bits(shared.mapped + 8, FLOATS(7, 5, 1, 2, 1), 5));
    nilgrad_predictor_free(predictor);
}

static void recorded_steps_are_those_from_the_host_and_the_app_sees_the_weights(void) {
    const char *settings = "{\"loss\": \"mse\", \"batch\": 2}";
    NilgradTrainer *recorded, *hosted;
    OK(nilgrad_trainer_new(device, model, settings, &recorded));
    OK(nilgrad_trainer_new(device, model, settings, &hosted));
    OK(nilgrad_frame_bind_trainer(frame, recorded));
    for (int step = 0; step < 3; step++) {
        if (step == 2) {
            OK(nilgrad_frame_reset_optimizer(frame));
            OK(nilgrad_trainer_reset_optimizer(hosted));
        }
        record_batch();
        OK(nilgrad_frame_step(frame));
        OK(nilgrad_trainer_step(hosted, &INPUT, 1, &TARGET, 1));
    }
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_WEIGHTS, NULL, floats(8, 16)));
    OK(nilgrad_frame_submit(frame));

    VkBuffer weights;
    VkDeviceSize size;
    OK(nilgrad_vulkan_weight_buffer(recorded, &weights, &size));
    EXPECT(size >= 64);
    VkBufferCopy bytes = {.dstOffset = 24 * sizeof(float), .size = 64};
    app_submit(&app, app_record_copy(&app, weights, shared.buffer, bytes), VK_NULL_HANDLE);
    run_frame();
    NilgradArrays *parameters = parameters_of(hosted);
    EXPECT(same_bits(shared.mapped + 8, parameters->items[0].values, 4) && shared.mapped[8] != 1);
    EXPECT(same_bits(shared.mapped + 8, shared.mapped + 24, 16) && same_parameters(recorded, hosted));
    nilgrad_arrays_free(parameters);
    nilgrad_trainer_free(recorded);
    nilgrad_trainer_free(hosted);
}

enum { THREAD_STEPS = 50 };

static void *train_from_the_host(void *trainer) {
    OK(nilgrad_trainer_new(device, model, "{\"loss\": \"mse\", \"batch\": 2}", trainer));
    for (int step = 0; step < THREAD_STEPS; step++) {
        OK(nilgrad_trainer_step(*(NilgradTrainer **)trainer, &INPUT, 1, &TARGET, 1));
    }
    return NULL;
}

static void another_thread_compiles_and_trains_while_the_app_submits(void) {
    NilgradTrainer *recorded, *hosted;
    OK(nilgrad_trainer_new(device, model, "{\"loss\": \"mse\", \"batch\": 2}", &recorded));
    OK(nilgrad_frame_bind_trainer(frame, recorded));
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, train_from_the_host, &hosted) == 0);
    for (int step = 0; step < THREAD_STEPS; step++) {
        record_batch();
        OK(nilgrad_frame_step(frame));
        OK(nilgrad_frame_submit(frame));
        lock(&queue_lock);
        VK_CHECK(vkQueueWaitIdle(app.queue));
        unlock(&queue_lock);
    }
    EXPECT(pthread_join(thread, NULL) == 0 && same_parameters(recorded, hosted));
    nilgrad_trainer_free(recorded);
    nilgrad_trainer_free(hosted);
}

// `give_back` finds that the copy has not run.
static void a_frame_is_left_unsubmitted(void) {
    NilgradReading *reading;
    OK(nilgrad_reading_new(device, &reading));
    record_batch();
    OK(nilgrad_frame_step(frame));
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_LOSS, NULL, floats(FLOAT_COUNT - 1, 1)));
    OK(nilgrad_frame_read(frame, NILGRAD_PART_LOSS, NULL, reading));
    nilgrad_reading_free(reading);
}

static void several_inputs_give_what_they_do_from_the_host(const char *path) {
    NilgradModel *several;
    NilgradPorts *ports;
    NilgradPredictor *predictor;
    OK(nilgrad_model_load(path, &several));
    OK(nilgrad_model_set_length(several, "s63", 2));
    OK(nilgrad_model_set_length(several, "s59", 2));
    OK(nilgrad_model_ports(several, &ports));
    OK(nilgrad_predictor_new(device, several, "{\"batch\": 1}", &predictor));
    const char *main_name = ports->inputs[ports->main_input].name;
    const char *other_name = ports->inputs[1 - ports->main_input].name;
    memcpy(shared.mapped + 8, FLOATS(1, 0), 8);
    const size_t shape[] = {1, 2};
    const NilgradArray inputs[] = {{main_name, X, 2, shape, 2}, {other_name, shared.mapped + 8, 2, shape, 2}};
    NilgradArrays *expected, *arrived;
    OK(nilgrad_predictor_predict(predictor, inputs, 2, &expected));

    NilgradReading *reading;
    OK(nilgrad_reading_new(device, &reading));
    OK(nilgrad_frame_bind_predictor(frame, predictor));
    OK(nilgrad_frame_input(frame, floats(0, 2), 1));
    REFUSED(nilgrad_frame_forward(frame), other_name);
    OK(nilgrad_frame_named_input(frame, other_name, floats(8, 2)));
    OK(nilgrad_frame_forward(frame));
    OK(nilgrad_frame_read(frame, NILGRAD_PART_OUTPUT, ports->outputs[0].name, reading));
    run_frame();
    OK(nilgrad_reading_poll(reading, &arrived));
    EXPECT(arrived && arrived->items[0].count == expected->items[0].count);
    EXPECT(same_bits(arrived->items[0].values, expected->items[0].values, expected->items[0].count));
    nilgrad_arrays_free(expected);
    nilgrad_arrays_free(arrived);
    nilgrad_reading_free(reading);
    nilgrad_predictor_free(predictor);
    nilgrad_ports_free(ports);
    nilgrad_model_free(several);
}

static void a_wrong_description_is_refused(void) {
    NilgradDevice *none;
    NilgradVulkanDevice vulkan;
#define ADOPT_WITH(change) (vulkan = described(), vulkan.change, nilgrad_vulkan_adopt(&vulkan, &none))
    NEEDS(ADOPT_WITH(get_instance_proc_addr = NULL), "get_instance_proc_addr");
    NEEDS(ADOPT_WITH(instance = NULL), "instance");
    NEEDS(ADOPT_WITH(physical_device = NULL), "physical_device");
    NEEDS(ADOPT_WITH(device = NULL), "device");
    NEEDS(ADOPT_WITH(create_info = NULL), "create_info");
    REFUSED(ADOPT_WITH(create_info = &(VkDeviceCreateInfo){0}), "sType");
    REFUSED(ADOPT_WITH(queue_index = 1), "no plain queue 1");
    REFUSED(ADOPT_WITH(queue_family_index = 99), "family 99");
    REFUSED(ADOPT_WITH(unlock_queue = NULL), "go together");
    REFUSED(ADOPT_WITH(queue_index = 0), "adopted already");
    FAILS(ADOPT_WITH(api_version = VK_API_VERSION_1_0), NILGRAD_ERROR_NO_DEVICE, "Vulkan 1.0");
    VkDeviceCreateInfo info = app.device_info;
    info.pNext = &(VkPhysicalDeviceVulkanMemoryModelFeatures){
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES,
        .vulkanMemoryModel = VK_TRUE,
    };
    FAILS(ADOPT_WITH(create_info = &info), NILGRAD_ERROR_NO_DEVICE, "vulkanMemoryModelDeviceScope");
}

static void wrong_buffers_and_ranges_are_refused(void) {
    NilgradBuffer *source;
    NEEDS(nilgrad_vulkan_adopt_buffer(device, VK_NULL_HANDLE, 4, shared.usage, &source), "buffer");
    REFUSED(nilgrad_vulkan_adopt_buffer(device, shared.buffer, 0, shared.usage, &source), "`size` is 0");
    REFUSED(nilgrad_vulkan_adopt_buffer(device, shared.buffer, 1 << 20, shared.usage, &source), "`size` is 1048576");
    REFUSED(nilgrad_vulkan_adopt_buffer(device, shared.buffer, shared.size, 0, &source), "`usage`");
    OK(nilgrad_vulkan_adopt_buffer(device, shared.buffer, shared.size, VK_BUFFER_USAGE_TRANSFER_SRC_BIT, &source));

    NilgradTrainer *trainer;
    REFUSED(nilgrad_frame_step(frame), "is bound");
    OK(nilgrad_trainer_new(device, model, SGD, &trainer));
    OK(nilgrad_frame_bind_trainer(frame, trainer));
    REFUSED(nilgrad_frame_step(frame), "input");
    NEEDS(nilgrad_frame_input(frame, (NilgradRange){NULL, 0, 16}, 2), "range.buffer");
    REFUSED(nilgrad_frame_input(frame, floats(0, 0), 2), "`range.size` is 0");
    REFUSED(nilgrad_frame_input(frame, floats(0, 3), 2), "12 bytes");
    REFUSED(nilgrad_frame_input(frame, floats(FLOAT_COUNT - 3, 4), 2), "does not fit");
    REFUSED(nilgrad_frame_input(frame, (NilgradRange){lent, UINT64_MAX - 3, 16}, 2), "does not fit");
    REFUSED(nilgrad_frame_input(frame, (NilgradRange){lent, 2, 16}, 2), "multiple of 4");
    REFUSED(nilgrad_frame_input(frame, floats(0, 6), 3), "3 rows");
    record_batch();
    REFUSED(nilgrad_frame_normal_gradient(frame, floats(0, 4)), "normals");
    OK(nilgrad_frame_step(frame));
    REFUSED(nilgrad_frame_copy(frame, NILGRAD_PART_LOSS, NULL, (NilgradRange){source, 32, 4}), "COPY_DST");
    REFUSED(nilgrad_frame_copy(frame, 99, NULL, floats(8, 1)), "`part` is 99");
    REFUSED(nilgrad_frame_copy(frame, NILGRAD_PART_LOSS, "loss", floats(8, 1)), "takes no name");
    NEEDS(nilgrad_frame_copy(frame, NILGRAD_PART_GRADIENT, NULL, floats(8, 1)), "name");
    OK(nilgrad_frame_copy(frame, NILGRAD_PART_LOSS, NULL, floats(8, 1)));
    run_frame();
    EXPECT(shared.mapped[8] == 11.25f);
    nilgrad_buffer_free(source);
    nilgrad_trainer_free(trainer);
}

static void objects_of_other_devices_are_refused(void) {
    NilgradDevice *cpu;
    NilgradTrainer *trainer;
    OK(nilgrad_device_open("cpu", &cpu));
    OK(nilgrad_trainer_new(cpu, model, SGD, &trainer));
    REFUSED(nilgrad_frame_new(cpu, &(NilgradFrame *){NULL}), "not the app's own");
    REFUSED(nilgrad_frame_bind_trainer(frame, trainer), "`trainer` belongs to another device");
    REFUSED(nilgrad_vulkan_weight_buffer(trainer, &(VkBuffer){0}, &(VkDeviceSize){0}), "not on the app's device");
    nilgrad_trainer_free(trainer);
    nilgrad_device_free(cpu);
}

// Two copies to the same bytes, with no barrier. The validation layer must object, or it is not checking that.
static void commit_a_hazard(void) {
    AppBuffer buffer = app_buffer(&app, 8, APP_ON_DEVICE);
    VkBufferCopy bytes = {.dstOffset = 4, .size = 4};
    for (int times = 0; times < 2; times++) {
        app_submit(&app, app_record_copy(&app, buffer.buffer, buffer.buffer, bytes), VK_NULL_HANDLE);
    }
    VK_CHECK(vkQueueWaitIdle(app.queue));
    app_destroy_buffer(&app, buffer);
}

#define SOLVER(more) "{\"loss\": \"mse\", \"batch\": 2, \"input_gradient\": true" more "}"
#define MIXED SOLVER(", \"precision\": \"mixed\"")

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    // The least that an app can have: Vulkan 1.1, with no extension and no feature.
    app_start(&app, VK_API_VERSION_1_1);
    app_open_device(&app, NULL);
    if (strcmp(argv[1], "--hazard") == 0) {
        commit_a_hazard();
        app_stop(&app);
        return 0;
    }
    model = small_model();
    adopt();
    a_wrong_description_is_refused();
    wrong_buffers_and_ranges_are_refused();
    objects_of_other_devices_are_refused();
    REFUSED(nilgrad_solver_new(device, model, MIXED, &(NilgradSolver *){NULL}), "f16");
    a_solver_gives_its_results_to_buffers_and_readings(SOLVER(""));
    rows_are_counted_and_weighted();
    a_predictor_takes_new_weights();
    several_inputs_give_what_they_do_from_the_host(argv[1]);
    give_back();
    // The queue can be adopted again.
    adopt();
    recorded_steps_are_those_from_the_host_and_the_app_sees_the_weights();
    another_thread_compiles_and_trains_while_the_app_submits();
    a_frame_is_left_unsubmitted();
    give_back();
    app_stop(&app);

    VkPhysicalDeviceVulkan13Features features13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
    VkPhysicalDeviceVulkan12Features features12 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceVulkan11Features features11 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
    features11.pNext = &features12;
    features12.pNext = &features13;
    app_start(&app, VK_API_VERSION_1_3);
    OK(nilgrad_vulkan_choose_features(vkGetInstanceProcAddr, app.instance, app.gpu, &features11, &features12,
                                      &features13));
    app_open_device(&app, &features11);
    adopt();
    a_solver_gives_its_results_to_buffers_and_readings(MIXED);
    give_back();
    app_stop(&app);
    nilgrad_model_free(model);
    return 0;
}
