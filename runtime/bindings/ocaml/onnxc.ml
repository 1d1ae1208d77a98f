(* The order of each type's constructors is that of an enum in onnxc.h or stubs.c. *)
open Bigarray

exception Error of string

let () = Callback.register_exception "Onnxc.Error" (Error "")

type t
type floats = (float, float32_elt, c_layout) Array1.t

type values =
  | Floats of floats
  | Ints of (int64, int64_elt, c_layout) Array1.t
  | Bools of (int, int8_unsigned_elt, c_layout) Array1.t

type role =
  | Input | Target | Output | Parameter | Frozen | Statistic
  | Optimizer_state | Hyperparameter | Gradient

type tensor = { name : string; shape : int array }
type score = { loss : float; accuracy : float }
type program = Step | Evaluate | Gradients | Predict | Forward | Backward
type format = Weights | Checkpoint

external create_from_path : string -> int -> int -> t = "caml_onnxc_create"
external tensors : t -> role -> tensor array = "caml_onnxc_tensors"
external set_length : t -> int -> unit = "caml_onnxc_set_length"
external run : program -> t -> values array -> score = "caml_onnxc_run"
external update : t -> unit = "caml_onnxc_update"
external zero_gradients : t -> unit = "caml_onnxc_zero_gradients"
external read_into : t -> role -> string -> floats -> unit = "caml_onnxc_read"
external write : t -> role -> string -> floats -> unit = "caml_onnxc_write"
external blend : t -> source:t -> float -> unit = "caml_onnxc_blend"
external save : format -> t -> string -> unit = "caml_onnxc_save"
external load : format -> t -> string -> unit = "caml_onnxc_load"

let create ?(threads = 1) ?(seed = 0) path =
  create_from_path (if Filename.is_implicit path then "./" ^ path else path) threads seed

let step trainer values = (run Step trainer values).loss
let evaluate = run Evaluate
let gradients trainer values = (run Gradients trainer values).loss
let predict trainer values = ignore (run Predict trainer values)
let forward trainer values = ignore (run Forward trainer values)

let backward trainer gradients =
  ignore (run Backward trainer (Array.map (fun values -> Floats values) gradients))

let read trainer role name =
  let count =
    match Array.find_opt (fun tensor -> tensor.name = name) (tensors trainer role) with
    | Some tensor -> Array.fold_left ( * ) 1 tensor.shape
    | None -> 0
  in
  let values = Array1.create float32 c_layout count in
  read_into trainer role name values;
  values

let set trainer name value =
  write trainer Hyperparameter name (Array1.of_array float32 c_layout [| value |])

let save_onnx = save Weights
let load_weights = load Weights
let save_checkpoint = save Checkpoint
let load_checkpoint = load Checkpoint
