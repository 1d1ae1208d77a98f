package onnxc;

/** What a tensor is for, in the order of the C API's {@code onnxc_role}. */
public enum Role {
  INPUT, TARGET, OUTPUT, PARAMETER, FROZEN, STATISTIC, OPTIMIZER_STATE, HYPERPARAMETER, GRADIENT
}
