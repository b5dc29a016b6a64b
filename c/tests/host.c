// The functions of nilgrad.h, on the device that is named first. The second argument is a model with several inputs.
#include "expect.h"

static NilgradDevice *device;
static NilgradModel *model;

static bool predicts(const NilgradPredictor *predictor, const float *expected) {
    NilgradArrays *outputs;
    OK(nilgrad_predictor_predict(predictor, &INPUT, 1, &outputs));
    const NilgradArray *y = &outputs->items[0];
    bool right = outputs->count == 1 && y->rank == 2 && y->shape[0] == 2 && same_bits(y->values, expected, 2);
    nilgrad_arrays_free(outputs);
    return right;
}

static void a_device_describes_itself(const char *name) {
    EXPECT(strcmp(nilgrad_version(), NILGRAD_VERSION) == 0);
    NilgradDevice *cached;
    NilgradBytes *info, *adapters;
    OK(nilgrad_device_with_cache(device, &cached));
    OK(nilgrad_device_info(cached, &info));
    OK(nilgrad_adapters(&adapters));
    bool is_cpu = strcmp(name, "cpu") == 0;
    EXPECT(strlen(info->data) == info->size && is_cpu == (strstr(info->data, "\"backend\":\"cpu\"") != NULL));
    EXPECT(is_cpu || strstr(adapters->data, info->data));
    nilgrad_bytes_free(info);
    nilgrad_bytes_free(adapters);
    nilgrad_device_free(cached);
}

static void a_model_survives_bytes_and_files(void) {
    NilgradBytes *onnx, *summary;
    NilgradModel *copies[3];
    OK(nilgrad_model_to_onnx(model, &onnx));
    OK(nilgrad_model_from_onnx(onnx->data, onnx->size, &copies[0]));
    nilgrad_bytes_free(onnx);
    OK(nilgrad_model_save(model, "small.onnx"));
    OK(nilgrad_model_load("small.onnx", &copies[1]));
    OK(nilgrad_model_save_weights(model, "small.safetensors"));
    OK(nilgrad_model_from_recipe("mlp:2,inputs=2,outputs=1", 7, &copies[2]));
    OK(nilgrad_model_load_weights(copies[2], "small.safetensors"));
    for (int at = 0; at < 3; at++) {
        NilgradPredictor *predictor;
        OK(nilgrad_predictor_new(device, copies[at], "{\"batch\": 1}", &predictor));
        nilgrad_model_free(copies[at]);
        EXPECT(predicts(predictor, FLOATS(5.5f, 3.5f)));
        nilgrad_predictor_free(predictor);
    }
    OK(nilgrad_model_summary(model, &summary));
    EXPECT(strstr(summary->data, "\"fc2.weight\""));
    nilgrad_bytes_free(summary);
}

static void a_model_is_exported_as_wgsl(void) {
    NilgradWgsl *plain, *halved;
    OK(nilgrad_model_to_wgsl(model, "net_", 1, 2, false, false, &plain));
    OK(nilgrad_model_to_wgsl(model, "net_", 1, 2, true, true, &halved));
    EXPECT(strstr(plain->source, "fn net_forward(input: vec2f) -> f32") && !strstr(plain->source, "net_normal"));
    EXPECT(strstr(plain->source, "@group(1) @binding(2)") && strstr(halved->source, "fn net_normal"));
    EXPECT(plain->weights_size == 64 && same_bits(plain->weights, FLOATS(1, 0, 0, 1), 4) && halved->weights_size == 32);
    nilgrad_wgsl_free(plain);
    nilgrad_wgsl_free(halved);
}

static void a_solver_gives_the_gradients(void) {
    NilgradSolver *solver;
    NilgradArrays *gradients;
    const NilgradArray *found;
    float loss;
    OK(nilgrad_solver_new(device, model, "{\"loss\": \"mse\", \"batch\": 2}", &solver));
    OK(nilgrad_solver_gradients(solver, &INPUT, 1, &TARGET, 1, &loss, &gradients));
    OK(nilgrad_arrays_find(gradients, "fc2.weight", &found));
    EXPECT(loss == 11.25f && gradients->count == 4 && found->count == 2 && same_bits(found->values, FLOATS(9, 9), 2));
    REFUSED(nilgrad_arrays_find(gradients, "fc3.weight", &found), "fc3.weight");
    nilgrad_arrays_free(gradients);

    NilgradBytes *report;
    bool passed = false;
    OK(nilgrad_solver_check(solver, &INPUT, 1, &TARGET, 1, &passed, &report));
    EXPECT(passed && strstr(report->data, "\"passed\":true"));
    nilgrad_bytes_free(report);

    OK(nilgrad_solver_set_parameter(solver, &(NilgradArray){"fc2.bias", FLOATS(-1), 1, (size_t[]){1}, 1}));
    OK(nilgrad_solver_gradients(solver, &INPUT, 1, &TARGET, 1, &loss, &gradients));
    EXPECT(loss == 4.5f);
    nilgrad_arrays_free(gradients);
    nilgrad_solver_free(solver);
}

static void a_predictor_gives_normals(void) {
    NilgradPredictor *predictor;
    NilgradArrays *normals;
    OK(nilgrad_predictor_new(device, model, "{\"batch\": 2, \"normals\": true}", &predictor));
    OK(nilgrad_predictor_normals(predictor, &INPUT, 1, &normals));
    EXPECT(normals->items[0].count == 4 && same_bits(normals->items[0].values, FLOATS(1, 2, 1), 3));
    nilgrad_arrays_free(normals);
    nilgrad_predictor_free(predictor);
}

static void a_trainer_steps_and_its_predictor_follows(void) {
    NilgradTrainer *trainer;
    NilgradPredictor *follower;
    NilgradProgress progress;
    NilgradEvaluation evaluation;
    OK(nilgrad_trainer_new(device, model, SGD, &trainer));
    OK(nilgrad_trainer_predictor(trainer, 2, false, &follower));
    REFUSED(nilgrad_trainer_predictor(trainer, 2, true, &(NilgradPredictor *){NULL}), "average");
    OK(nilgrad_trainer_evaluate(trainer, &INPUT, 1, &TARGET, 1, &evaluation));
    EXPECT(evaluation.loss == 11.25 && isnan(evaluation.accuracy) && evaluation.r_squared == -44);
    OK(nilgrad_trainer_set_parameter(trainer, &(NilgradArray){"fc2.bias", FLOATS(1.5f), 1, (size_t[]){1}, 1}));
    EXPECT(predicts(follower, FLOATS(6.5f, 4.5f)));
    OK(nilgrad_trainer_set_parameter(trainer, &(NilgradArray){"fc2.bias", FLOATS(0.5f), 1, (size_t[]){1}, 1}));

    OK(nilgrad_trainer_set_learning_rate(trainer, 0.125));
    OK(nilgrad_trainer_step(trainer, &INPUT, 1, &TARGET, 1));
    OK(nilgrad_trainer_progress(trainer, &progress));
    EXPECT(progress.steps == 1 && progress.rows == 2 && progress.loss == 11.25 && progress.learning_rate == 0.125);
    EXPECT(progress.skipped_steps == 0 && progress.bad_step == 0);
    OK(nilgrad_trainer_progress(trainer, &progress));
    EXPECT(isnan(progress.loss));
    NilgradArrays *parameters = parameters_of(trainer);
    EXPECT(same_bits(parameters->items[2].values, FLOATS(1 - 1.125f, 2 - 1.125f), 2));
    nilgrad_arrays_free(parameters);
    nilgrad_trainer_free(trainer);
    EXPECT(!predicts(follower, FLOATS(5.5f, 3.5f)));
    nilgrad_predictor_free(follower);
}

static void loaded_data_and_a_checkpoint_give_the_same_steps(void) {
    const char *settings = "{\"loss\": \"mse\", \"batch\": 2, \"accumulate\": true}";
    NilgradTrainer *first, *second;
    NilgradBytes *notes;
    OK(nilgrad_trainer_new(device, model, settings, &first));
    OK(nilgrad_trainer_new(device, model, settings, &second));
    OK(nilgrad_trainer_load_data(first, &INPUT, 1, &TARGET, 1));
    OK(nilgrad_trainer_accumulate(first, &INPUT, 1, &TARGET, 1));
    OK(nilgrad_trainer_step_on_sample(first, 1, 5));
    NilgradProgress progress;
    OK(nilgrad_trainer_progress(first, &progress));
    EXPECT(progress.steps == 1 && progress.rows == 3 && !same_parameters(first, second));

    OK(nilgrad_trainer_save_checkpoint(first, "checkpoint.safetensors", "row 3"));
    OK(nilgrad_trainer_load_checkpoint(second, "checkpoint.safetensors", &notes));
    EXPECT(strcmp(notes->data, "row 3") == 0);
    nilgrad_bytes_free(notes);
    for (int resets = 0; resets < 2; resets++) {
        if (resets) OK(nilgrad_trainer_reset_optimizer(second));
        OK(nilgrad_trainer_step_on(first, (size_t[]){0, 1}, 2));
        OK(nilgrad_trainer_step(second, &INPUT, 1, &TARGET, 1));
        EXPECT(same_parameters(first, second) == !resets);
    }
    nilgrad_trainer_free(first);
    nilgrad_trainer_free(second);
}

static void several_inputs_go_by_name_in_the_shapes_of_their_ports(const char *path) {
    NilgradModel *several;
    NilgradPorts *ports;
    OK(nilgrad_model_load(path, &several));
    REFUSED(nilgrad_model_set_length(several, "depth", 5), "no length \"depth\"");
    // PyTorch's names for the lengths of the tokens and of their mask.
    OK(nilgrad_model_set_length(several, "s63", 5));
    OK(nilgrad_model_set_length(several, "s59", 5));
    OK(nilgrad_model_ports(several, &ports));
    EXPECT(ports->input_count == 2);

    static const float ones[] = {1, 1, 1, 1, 1};
    NilgradArray inputs[2];
    for (int at = 0; at < 2; at++) {
        const NilgradPort *port = &ports->inputs[at];
        EXPECT(port->has_rows && port->rank == 1 && port->shape[0] == 5 && port->count == 5);
        static const size_t shape[] = {1, 5};
        inputs[1 - at] = (NilgradArray){port->name, ones, 5, shape, 2};
    }
    NilgradPredictor *predictor;
    NilgradArrays *outputs;
    OK(nilgrad_predictor_new(device, several, "{\"batch\": 1}", &predictor));
    REFUSED(nilgrad_predictor_predict(predictor, inputs, 1, &outputs), ports->inputs[0].name);
    OK(nilgrad_predictor_predict(predictor, inputs, 2, &outputs));
    EXPECT(outputs->count == ports->output_count && outputs->items[0].count == ports->outputs[0].count);
    EXPECT(strcmp(outputs->items[0].name, ports->outputs[0].name) == 0);
    nilgrad_arrays_free(outputs);
    nilgrad_predictor_free(predictor);
    nilgrad_ports_free(ports);
    nilgrad_model_free(several);
}

static void bad_arguments_are_named(void) {
    NilgradDevice *no_device = device;
    FAILS(nilgrad_device_open("no such adapter", &no_device), NILGRAD_ERROR_NO_DEVICE, "no such adapter");
    EXPECT(no_device == NULL);
    REFUSED(nilgrad_device_open("\xff", &no_device), "`name` is not UTF-8");

    NilgradModel *no_model;
    FAILS(nilgrad_model_load("missing.onnx", &no_model), NILGRAD_ERROR_IO, "missing.onnx");
    FAILS(nilgrad_model_from_onnx("not a model", 11, &no_model), NILGRAD_ERROR_FORMAT, "ONNX");
    REFUSED(nilgrad_model_from_onnx("", SIZE_MAX, &no_model), "`data` cannot have");
    REFUSED(nilgrad_model_from_recipe("model.onnx", 0, &no_model), "is no recipe");
    NEEDS(nilgrad_model_set_parameter(model, &INPUT), "parameter.name");
    REFUSED(nilgrad_model_set_parameter(model, &(NilgradArray){"fc2.bias", X, 2, (size_t[]){2}, 1}), "shape [2]");

    NilgradTrainer *trainer;
    NEEDS(nilgrad_trainer_new(device, NULL, SGD, &trainer), "model");
    NEEDS(nilgrad_trainer_new(device, model, NULL, &trainer), "settings");
    REFUSED(nilgrad_trainer_new(device, model, "loss=mse", &trainer), "the settings");
    REFUSED(nilgrad_trainer_new(device, model, "{\"bacth\": 2}", &trainer), "bacth");
    OK(nilgrad_trainer_new(device, model, SGD, &trainer));

    const size_t *shape = INPUT.shape;
    const float *askew = (const float *)((uintptr_t)X + 1);
#define STEP(...) nilgrad_trainer_step(trainer, &(NilgradArray){__VA_ARGS__}, 1, &TARGET, 1)
    NEEDS(STEP(NULL, NULL, 4, shape, 2), "inputs[0].values");
    NEEDS(STEP(NULL, X, 4, NULL, 2), "inputs[0].shape");
    REFUSED(STEP(NULL, X, 3, shape, 2), "`inputs[0]` has 3 values");
    REFUSED(STEP(NULL, X, 0, (size_t[]){SIZE_MAX / 2 + 1, 2}, 2), "`inputs[0]` has 0 values");
    REFUSED(STEP(NULL, X, SIZE_MAX, (size_t[]){SIZE_MAX}, 1), "`inputs[0].values` cannot have");
    REFUSED(STEP(NULL, askew, 2, (size_t[]){1, 2}, 2), "not aligned");
    REFUSED(STEP(NULL, X, 4, (size_t[]){1, 4}, 2), "[1, 4]");
    REFUSED(STEP(NULL, X, 2, (size_t[]){1, 2}, 2), "[2, 1]");
    REFUSED(STEP("z", X, 4, shape, 2), "no input \"z\"");
    REFUSED(nilgrad_trainer_step(trainer, (NilgradArray[]){INPUT, INPUT}, 2, &TARGET, 1), "two of the `inputs`");
    NEEDS(nilgrad_trainer_step(trainer, &INPUT, 1, NULL, 1), "targets");
    REFUSED(nilgrad_trainer_step(trainer, &INPUT, 1, NULL, 0), "target");
    NEEDS(nilgrad_trainer_step_on(trainer, NULL, 1), "rows");
    REFUSED(nilgrad_trainer_set_learning_rate(trainer, NAN), "NaN");
    NEEDS(nilgrad_trainer_progress(trainer, NULL), "result");
    NEEDS(nilgrad_trainer_save_checkpoint(trainer, NULL, ""), "path");

    NilgradProgress progress;
    OK(nilgrad_trainer_progress(trainer, &progress));
    EXPECT(progress.steps == 0);
    nilgrad_trainer_free(trainer);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3 && strcmp(nilgrad_last_error(), "") == 0);
    OK(nilgrad_device_open(argv[1], &device));
    model = small_model();
    a_device_describes_itself(argv[1]);
    a_model_survives_bytes_and_files();
    a_model_is_exported_as_wgsl();
    a_solver_gives_the_gradients();
    a_predictor_gives_normals();
    a_trainer_steps_and_its_predictor_follows();
    loaded_data_and_a_checkpoint_give_the_same_steps();
    several_inputs_go_by_name_in_the_shapes_of_their_ports(argv[2]);
    bad_arguments_are_named();
    nilgrad_model_free(model);
    nilgrad_device_free(device);
    return 0;
}
