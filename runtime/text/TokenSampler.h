// Samples the next token from a model's logits.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/host/RandomGenerator.h"

namespace onnxc::runtime {

/// The filters apply in this order, as they do in Hugging Face's transformers.
struct TokenSampler {
  int32_t sampleToken(std::span<const float> logits, RandomGenerator& random) const {
    auto best = std::ranges::max_element(logits);
    if (temperature == 0) return static_cast<int32_t>(best - logits.begin());

    struct Candidate {
      double weight;
      int32_t token;
    };
    std::vector<Candidate> candidates;
    for (int32_t token = 0; float logit : logits)
      candidates.push_back({std::exp((logit - *best) / temperature), token++});
    size_t count = topK > 0 ? std::min<size_t>(topK, candidates.size()) : candidates.size();
    if (topK > 0 || topP < 1)
      std::ranges::partial_sort(candidates, candidates.begin() + count, std::greater(),
                                &Candidate::weight);

    std::vector<double> sums;
    for (double sum = 0; Candidate candidate : std::span(candidates).first(count))
      sums.push_back(sum += candidate.weight);
    auto last = std::ranges::lower_bound(sums, topP * sums.back());
    constexpr int64_t resolution = int64_t{1} << 53;
    double sample = *last * static_cast<double>(random.sampleBelow(resolution)) / resolution;
    return candidates[std::upper_bound(sums.begin(), last, sample) - sums.begin()].token;
  }

  double temperature = 1;  ///< 0 is greedy decoding.
  int64_t topK = 0;        ///< Keeps the k most probable tokens; 0 keeps all.
  double topP = 1;         ///< Keeps the fewest most probable tokens that reach this probability.
};

}  // namespace onnxc::runtime
