(** Train models that onnxc compiled. *)

(** A call failed, and changed nothing. *)
exception Error of string

(** One set of weights and optimizer state, for one domain at a time. *)
type t

type floats = (float, Bigarray.float32_elt, Bigarray.c_layout) Bigarray.Array1.t

(** Complete rows in row-major order. *)
type values =
  | Floats of floats
  | Ints of (int64, Bigarray.int64_elt, Bigarray.c_layout) Bigarray.Array1.t
  | Bools of (int, Bigarray.int8_unsigned_elt, Bigarray.c_layout) Bigarray.Array1.t

type role =
  | Input | Target | Output | Parameter | Frozen | Statistic
  | Optimizer_state | Hyperparameter | Gradient

type tensor = { name : string; shape : int array }
type score = { loss : float; accuracy : float }

(** Takes the path of a library that [onnxc --emit shared] wrote. *)
val create : ?threads:int -> ?seed:int -> string -> t

val tensors : t -> role -> tensor array

(** Sets the length of the sequences in later calls, from 1 to the compiled length. *)
val set_length : t -> int -> unit

(** Trains on the inputs and then the target, and returns their loss before the update. *)
val step : t -> values array -> float

val evaluate : t -> values array -> score

(** Returns the loss, and leaves the gradients for [read]. *)
val gradients : t -> values array -> float

(** Fills the arrays that follow the inputs. *)
val predict : t -> values array -> unit

(** For [--loss external]: as [predict], but in training mode. *)
val forward : t -> values array -> unit

(** Takes the gradient for each float output of the latest [forward], and adds to the parameters'
    gradients. Arrays for the gradient for each float input may follow. *)
val backward : t -> floats array -> unit

(** Applies the accumulated gradients, and clears them. *)
val update : t -> unit

val zero_gradients : t -> unit
val read : t -> role -> string -> floats
val write : t -> role -> string -> floats -> unit

(** Sets a hyperparameter, such as ["lr"]. *)
val set : t -> string -> float -> unit

(** Moves each weight this fraction of the way to those of [source]. *)
val blend : t -> source:t -> float -> unit

val save_onnx : t -> string -> unit
val load_weights : t -> string -> unit
val save_checkpoint : t -> string -> unit
val load_checkpoint : t -> string -> unit
