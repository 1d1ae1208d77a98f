// An agent learns to balance a pole on a cart, by double Q-learning, inside a plain C++ loop.
#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "policy.hpp"

using State = std::array<float, 4>;  // Position, velocity, angle, angular velocity.
constexpr int maxEpisodeLength = 500;

std::mt19937 generator(0);
float sampleUniform(float low, float high) {
  return std::uniform_real_distribution(low, high)(generator);
}

State sampleInitialState() {
  State state;
  for (float& value : state) value = sampleUniform(-0.05F, 0.05F);
  return state;
}

/// Pushes a 1 kg cart, which carries a 0.1 kg pole 1 m long, left or right with 10 N for 20 ms.
State applyForce(State state, int direction) {
  constexpr float gravity = 9.8F, mass = 1.1F, poleMass = 0.1F, halfLength = 0.5F, tick = 0.02F;
  auto [x, velocity, angle, angularVelocity] = state;
  float sin = std::sin(angle), cos = std::cos(angle);
  float forcePerMass = ((direction ? 10.0F : -10.0F) +
                        poleMass * halfLength * angularVelocity * angularVelocity * sin) /
                       mass;
  float angularAcceleration = (gravity * sin - cos * forcePerMass) /
                              (halfLength * (4.0F / 3 - poleMass * cos * cos / mass));
  float acceleration = forcePerMass - poleMass * halfLength * angularAcceleration * cos / mass;
  return {x + tick * velocity, velocity + tick * acceleration, angle + tick * angularVelocity,
          angularVelocity + tick * angularAcceleration};
}

bool hasFallen(State state) { return std::abs(state[0]) > 2.4F || std::abs(state[2]) > 0.21F; }

int selectGreedyAction(policy::Trainer& agent, State state) {
  std::array<float, 2> values;
  agent.predict(state, values);
  return values[1] > values[0];
}

struct Transition {
  State state;
  int action;
  State nextState;
};

/// Moves the value of each action taken towards its reward plus the next state's value.
void trainOnReplay(policy::Trainer& agent, policy::Trainer& targetNetwork,
                   const std::vector<Transition>& replayBuffer) {
  constexpr float discount = 0.99F;
  std::vector<Transition> transitions;
  std::vector<float> states, nextStates;
  while (transitions.size() < policy::batch) {
    const Transition& transition =
        transitions.emplace_back(replayBuffer[generator() % replayBuffer.size()]);
    states.insert(states.end(), transition.state.begin(), transition.state.end());
    nextStates.insert(nextStates.end(), transition.nextState.begin(), transition.nextState.end());
  }
  std::array<float, 2 * policy::batch> targets, nextValues, targetValues;
  agent.predict(states, targets);  // The action not taken keeps its value, and so has no gradient.
  agent.predict(nextStates, nextValues);
  targetNetwork.predict(nextStates, targetValues);
  for (size_t row = 0; row < transitions.size(); ++row) {
    float nextValue = targetValues[2 * row + (nextValues[2 * row + 1] > nextValues[2 * row])];
    targets[2 * row + transitions[row].action] =
        hasFallen(transitions[row].nextState) ? 0 : 1 - discount + discount * nextValue;
  }
  agent.step(states, targets);
  targetNetwork.blend(agent, 0.02F);
}

double measureMeanEpisodeLength(policy::Trainer& agent) {
  constexpr int episodes = 10;
  double ticks = 0;
  for (int episode = 0; episode < episodes; ++episode) {
    State state = sampleInitialState();
    for (int tick = 0; tick < maxEpisodeLength && !hasFallen(state); ++tick, ++ticks)
      state = applyForce(state, selectGreedyAction(agent, state));
  }
  return ticks / episodes;
}

int main() {
  policy::Trainer agent({.lr = 1e-3F}), targetNetwork;
  std::vector<Transition> replayBuffer;
  State state = sampleInitialState();
  for (int step = 1; step <= 300'000; ++step) {
    bool explores = step < 1000 || sampleUniform(0, 1) < 0.2F;
    int action = explores ? sampleUniform(0, 1) < 0.5F : selectGreedyAction(agent, state);
    State next =
        replayBuffer.emplace_back(Transition{state, action, applyForce(state, action)}).nextState;
    state = hasFallen(next) || step % maxEpisodeLength == 0 ? sampleInitialState() : next;
    trainOnReplay(agent, targetNetwork, replayBuffer);
    if (step % 2000 != 0) continue;

    double ticks = measureMeanEpisodeLength(agent);
    std::printf("after %d steps the pole stays up for %.0f ticks\n", step, ticks);
    if (ticks >= 0.95 * maxEpisodeLength) {
      agent.save_onnx("balanced.onnx");
      return 0;
    }
  }
  return 1;
}
