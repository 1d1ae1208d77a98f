// The parsed command line. CommandLine.cpp documents each flag.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/Table.h"
#include "runtime/text/TokenSampler.h"
#include "runtime/trainer/LearningRateSchedule.h"

namespace onnxc::runtime {

struct TrainingOptions {
  int64_t epochs = 1;
  std::optional<int64_t> steps;
  std::map<std::string, std::optional<float>> hyperparameters;
  LearningRateSchedule schedule;
  Augmentation augmentation;

  StringList valid;
  int64_t patience = 0;

  std::string checkpoint;
  int64_t checkpointEvery = 0;
  bool resume = false;

  std::optional<int64_t> burnIn, thin;

  std::string log, tensorBoard, report;
  int64_t logEvery = 50;
};

struct GenerationOptions {
  std::string prompt = "\n";
  std::vector<int32_t> promptIds, stopTokens;
  int64_t tokens = 200;
  TokenSampler sampling;
};

struct Options {
  int threads = 0;
  int64_t seed = 0;
  std::string weights, output, samples;
  bool trains = false, json = false;

  StringList data;
  bool isText = false;  ///< Whether that data, and any for validation, is a corpus.
  std::map<std::string, double> scales;
  std::map<std::string, std::vector<Moments>> channels;
  StringList channelsLast;
  int64_t resize = 0;
  bool resetPreprocessing = false, shiftLabels = false, noShuffle = false, dropLast = false;
  double validSplit = 0;
  TableOptions table;

  TrainingOptions training;
  GenerationOptions generation;
};

}  // namespace onnxc::runtime
