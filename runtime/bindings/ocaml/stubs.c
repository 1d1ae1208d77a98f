/* OCaml's side of the C API, for a library that is loaded at run time. */
#include <caml/alloc.h>
#include <caml/bigarray.h>
#include <caml/callback.h>
#include <caml/custom.h>
#include <caml/fail.h>
#include <caml/memory.h>
#include <dlfcn.h>

#include "onnxc.h"

enum { STEP, EVALUATE, GRADIENTS, PREDICT, FORWARD, BACKWARD, PROGRAMS };

typedef struct {
  void* library;
  const onnxc_descriptor* model;
  onnxc_instance* instance;
  __typeof__(&onnxc_step) score_functions[PREDICT];
  __typeof__(&onnxc_predict) output_functions[PROGRAMS];
  __typeof__(&onnxc_update) update;
  __typeof__(&onnxc_describe) describe;
  size_t inputs;
} Trainer;

#define TRAINER(handle) (*(Trainer*)Data_custom_val(handle))
#define API(trainer, name) ((__typeof__(&onnxc_##name))dlsym((trainer).library, "onnxc_" #name))

static _Noreturn void raise_error(const char* message) {
  caml_raise_with_string(*caml_named_value("Onnxc.Error"), message);
}

static value check_status(Trainer trainer, onnxc_status status) {
  if (status != ONNXC_OK) raise_error(API(trainer, last_error)());
  return Val_unit;
}

static onnxc_buffer get_buffer(value array) {
  return (onnxc_buffer){Caml_ba_data_val(array), caml_ba_byte_size(Caml_ba_array_val(array))};
}

static void finalize(value handle) { API(TRAINER(handle), destroy)(TRAINER(handle).instance); }

value caml_onnxc_create(value path, value threads, value seed) {
  static struct custom_operations operations = {.identifier = "onnxc", .finalize = finalize};
  Trainer trainer = {dlopen(String_val(path), RTLD_NOW)};
  if (!trainer.library || !(trainer.model = dlsym(trainer.library, "onnxc_model")))
    raise_error(dlerror());
  if (API(trainer, api_version)() != ONNXC_API_VERSION)
    raise_error("the library was compiled by another version of onnxc");
  trainer.score_functions[STEP] = API(trainer, step);
  trainer.score_functions[EVALUATE] = API(trainer, evaluate);
  trainer.score_functions[GRADIENTS] = API(trainer, gradients);
  trainer.output_functions[PREDICT] = API(trainer, predict);
  trainer.output_functions[FORWARD] = API(trainer, forward);
  trainer.output_functions[BACKWARD] = API(trainer, backward);
  trainer.update = API(trainer, update);
  trainer.describe = API(trainer, describe);
  trainer.inputs = API(trainer, tensor_count)(trainer.model, ONNXC_INPUT);

  onnxc_options options = {.threads = Long_val(threads), .seed = Long_val(seed)};
  check_status(trainer, API(trainer, create)(trainer.model, &options, &trainer.instance));
  value handle =
      caml_alloc_custom_mem(&operations, sizeof trainer, API(trainer, memory_bytes)(trainer.model));
  TRAINER(handle) = trainer;
  return handle;
}

value caml_onnxc_tensors(value handle, value role) {
  CAMLparam1(handle);
  CAMLlocal4(tensors, record, name, shape);
  Trainer trainer = TRAINER(handle);
  tensors = caml_alloc(API(trainer, tensor_count)(trainer.model, Int_val(role)), 0);
  for (size_t i = 0; i < Wosize_val(tensors); ++i) {
    onnxc_tensor tensor;
    check_status(trainer, trainer.describe(trainer.model, Int_val(role), i, &tensor));
    name = caml_copy_string(tensor.name);
    shape = caml_alloc(tensor.rank, 0);
    for (size_t axis = 0; axis < tensor.rank; ++axis)
      Store_field(shape, axis, Val_long(tensor.shape[axis]));
    record = caml_alloc_tuple(2);
    Store_field(record, 0, name);
    Store_field(record, 1, shape);
    Store_field(tensors, i, record);
  }
  CAMLreturn(tensors);
}

value caml_onnxc_run(value program_tag, value handle, value arrays) {
  Trainer trainer = TRAINER(handle);
  int program = Int_val(program_tag);
  size_t count = Wosize_val(arrays);
  if (count > 4096) raise_error("a call takes at most 4096 arrays");
  onnxc_buffer buffers[count + 1];
  for (size_t i = 0; i < count; ++i) {
    buffers[i] = get_buffer(Field(Field(arrays, i), 0));
    if (program == BACKWARD) continue; /* OCaml's types guarantee that these are floats. */
    onnxc_role role = i < trainer.inputs   ? ONNXC_INPUT
                      : program >= PREDICT ? ONNXC_OUTPUT
                                           : ONNXC_TARGET;
    onnxc_tensor tensor;
    check_status(trainer, trainer.describe(trainer.model, role,
                                           i < trainer.inputs ? i : i - trainer.inputs, &tensor));
    if (Tag_val(Field(arrays, i)) != tensor.type)
      raise_error("an array's element type differs from its tensor's");
  }
  onnxc_score score = {0};
  check_status(trainer,
               program >= PREDICT
                   ? trainer.output_functions[program](trainer.instance, buffers, count)
                   : trainer.score_functions[program](trainer.instance, buffers, count, &score));
  value result = caml_alloc_float_array(2);
  Store_double_field(result, 0, score.loss);
  Store_double_field(result, 1, score.accuracy);
  return result;
}

value caml_onnxc_update(value handle) {
  return check_status(TRAINER(handle), TRAINER(handle).update(TRAINER(handle).instance));
}

value caml_onnxc_zero_gradients(value handle) {
  return check_status(TRAINER(handle),
                      API(TRAINER(handle), zero_gradients)(TRAINER(handle).instance));
}

#define CALL(handle, name, ...) \
  check_status(TRAINER(handle), API(TRAINER(handle), name)(TRAINER(handle).instance, __VA_ARGS__))

value caml_onnxc_set_length(value handle, value length) {
  if (!API(TRAINER(handle), set_length))
    raise_error("the library was compiled by another version of onnxc");
  return CALL(handle, set_length, Long_val(length));
}

value caml_onnxc_read(value handle, value role, value name, value array) {
  return CALL(handle, read, Int_val(role), String_val(name), get_buffer(array).data,
              get_buffer(array).bytes);
}

value caml_onnxc_write(value handle, value role, value name, value array) {
  return CALL(handle, write, Int_val(role), String_val(name), get_buffer(array).data,
              get_buffer(array).bytes);
}

value caml_onnxc_blend(value handle, value source, value fraction) {
  return CALL(handle, blend, TRAINER(source).instance, (float)Double_val(fraction));
}

value caml_onnxc_save(value format, value handle, value path) {
  return CALL(handle, save, Int_val(format), String_val(path));
}

value caml_onnxc_load(value format, value handle, value path) {
  return CALL(handle, load, Int_val(format), String_val(path));
}
