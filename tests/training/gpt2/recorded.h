// Printed by record.py, with PyTorch 2.13.0 and transformers 5.17.0.

#ifndef TIDEGATE_TESTS_TRAINING_GPT2_RECORDED_H_
#define TIDEGATE_TESTS_TRAINING_GPT2_RECORDED_H_

#include <array>

namespace tidegate::test {

struct RecordedStep {
  double loss;
  double gradient_norm;
};

using Recording = std::array<RecordedStep, 10>;

inline constexpr Recording kPlainRun = {{
    {8.5400524, 1.1058184},
    {8.2325363, 1.3206414},
    {7.8150277, 0.7875161},
    {7.5847011, 0.7443053},
    {7.2171555, 0.7884789},
    {6.9427919, 0.7627576},
    {6.5357132, 0.8144012},
    {6.2570519, 0.8558586},
    {5.8700194, 0.8646951},
    {5.5710864, 0.8304728},
}};

inline constexpr Recording kRunAtDepthThree = {{
    {8.5356035, 1.2474723},
    {8.3450241, 1.3747450},
    {7.9313345, 0.8666906},
    {7.6667523, 0.7630368},
    {7.3534923, 0.8070057},
    {7.0871067, 0.7687213},
    {6.7283502, 0.7951872},
    {6.4414659, 0.8588578},
    {6.1288676, 0.8665757},
    {5.7972040, 0.8542445},
}};

inline constexpr Recording kPaddedRun = {{
    {8.5505610, 1.0912790},
    {8.1623278, 1.2238505},
    {7.8053370, 1.0708060},
    {7.5177932, 0.8006109},
    {7.1981840, 0.8783009},
    {6.9157782, 0.8055714},
    {6.4741426, 0.8534804},
    {6.1826534, 0.9201245},
    {5.9310055, 0.8888668},
    {5.6184750, 0.8841564},
}};

inline constexpr Recording kBf16Run = {{
    {8.5402584, 1.1047696},
    {8.2317953, 1.3213278},
    {7.8144541, 0.7882677},
    {7.5839915, 0.7444446},
    {7.2160301, 0.7888349},
    {6.9425058, 0.7625431},
    {6.5369363, 0.8143374},
    {6.2576165, 0.8564179},
    {5.8697524, 0.8648579},
    {5.5735860, 0.8309634},
}};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_TRAINING_GPT2_RECORDED_H_
