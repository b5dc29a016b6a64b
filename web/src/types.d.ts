/** Numbers in row-major order. Class numbers and tokens are floats too. */
export interface Tensor {
  shape: number[];
  values: Float32Array;
}

export type Tensors = Map<string, Tensor>;

/** Tensors under the names of a model's inputs or outputs, or a tensor for the only one. */
export type Data = Tensor | Tensors;

export type Loss =
  | "mse" | "l1" | "huber" | "cross-entropy" | "bce"
  | "relative-l1" | "relative-l2" | "relative-l2-luminance" | "mape" | "smape";

export type Schedule = "neumann" | "substitution";

/** What to differentiate, and how. An unknown key is an error. */
export interface Options {
  /** The most rows to make room for. A larger batch is run in pieces. */
  batch: number;
  /** Without one, the targets are the loss's gradients with respect to the outputs. */
  loss?: Loss;
  schedule?: Schedule;
  /** Keeps only the paths that cross fewer weight layers than this. */
  terms?: number;
  /** Patterns with `*` and `?` for the parameters that get gradients. */
  parameters?: string[];
  last_layers?: number;
  input_gradient?: boolean;
  parameter_gradients?: boolean;
  precision?: "f32" | "mixed";
  /** In bytes. */
  memory_limit?: number;
  checkpointing?: boolean;
  quantize?: "q8_0" | "q4_0";
  mode?: "auto" | "eval" | "train";
  class_axis?: number;
  seed?: number;
  label_smoothing?: number;
  class_weights?: number[];
  row_weights?: boolean;
  /** The weight of the eikonal loss. */
  eikonal?: number;
  /** Uses the kernels of another class of adapter. A browser calls every GPU integrated. */
  kernels_for?: "discrete" | "integrated" | "software";
}

/** How gradients become updates. The rules and their defaults are PyTorch's, but that SGD has a momentum of 0.9. */
export interface Training {
  optimizer: "sgd" | "adam" | "adamw";
  lr: number;
  momentum?: number;
  betas?: [number, number];
  epsilon?: number;
  weight_decay?: number;
  clip_norm?: number;
  cosine_steps?: number;
  warmup_steps?: number;
  /** The decay of an average of the weights. */
  average?: number;
  groups?: { pattern: string; rate_factor?: number; weight_decay?: number }[];
  /** Updates only those values of a table whose gradient is not 0. */
  sparse?: boolean;
  /** Allows `Trainer.accumulate`. */
  accumulate?: boolean;
}

export interface DeviceInfo {
  name: string;
  backend: "webgpu" | "cpu";
  driver: string;
  /** A browser tells only whether its adapter is software. The CPU path has none. */
  class: "integrated" | "software" | null;
}

/** The keys are those of `nilgrad inspect --json`. These are the main ones. */
export interface Summary {
  /** The main input and the first output, each with the shape of one row. */
  input: { name: string; shape: number[] };
  output: { name: string; shape: number[] };
  inputs: { name: string; element_type: "float" | "integer" | "bool"; declared_shape: string; shape: number[]; has_rows: boolean }[];
  /** Each with the shape of one row. */
  outputs: { name: string; shape: number[] }[];
  parameters: { name: string; shape: number[] }[];
  operations: Record<string, number>;
  fixed_batch: number | null;
  gives_probabilities: boolean;
  notices: string[];
}

export interface Inspection {
  schedule: Schedule;
  sweeps: number;
  weight_depth: number;
  /** The weight layers, in the model's order. */
  layers: string[];
  /** For each sweep, the layers that it reaches. */
  layers_by_sweep: string[][];
  single_path: boolean;
}

export interface Check {
  passed: boolean;
  worst_tensor: string;
  /** Its ‖result − reference‖ / ‖reference‖, or `null` where either is not finite. */
  relative_error: number | null;
  tolerance: number;
  expected_error?: number;
  kinks_followed: number;
  excused: string[];
  /** Where rounding itself explains a failure: the node at which it loses the digits. */
  lost_at: string | null;
}

/** The keys are those of `nilgrad audit --json`. These are the main ones. A figure that is not finite is `null`. */
export interface Audit {
  loss: number | null;
  findings: { kind: string; layer: string; message: string; remedy: string }[];
  nilpotency_index: number;
  term_norms: (number | null)[];
  path_norms: (number | null)[];
  truncation_errors: (number | null)[];
  layers: { name: string; gradient_norm: number | null; term_norms: (number | null)[] }[];
}

export interface Progress {
  steps: number;
  /** The steps that changed nothing, because their loss or gradient was not finite. */
  skipped_steps: number;
  /** The mean over the rows since progress was last asked for. */
  loss: number | null;
  rows: number;
  learning_rate: number;
  bad_step: number | null;
}

export interface Evaluation {
  loss: number | null;
  accuracy: number | null;
  r_squared?: number;
}
