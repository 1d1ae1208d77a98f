cmake_minimum_required(VERSION 3.20)
project(cartpole LANGUAGES CXX)

find_package(onnxc REQUIRED)
onnxc_add_trainer(policy MODEL policy.onnxtxt LOSS mse BATCH 64 OPTIMIZER adam FLAGS --param layer*)

add_executable(cartpole cartpole.cpp)
target_link_libraries(cartpole PRIVATE policy)
