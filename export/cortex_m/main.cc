// Runs the model of `model.h` in TFLite Micro, on each sample of `inputs.bin`.
//
// The files are the host's, reached through semihosting, so this works under QEMU and under a
// debug probe. In a product, `ReadInputs` would take a frame from the camera instead.

#include <cstdint>
#include <cstdio>

#include "model.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

// The export report tells how much the model needs.
#ifndef ARENA_KIB
#define ARENA_KIB 256
#endif

namespace {

alignas(16) uint8_t arena[ARENA_KIB * 1024];

enum class Read { kSample, kEnd, kPartOfSample };

Read ReadInputs(tflite::MicroInterpreter& interpreter, FILE* file) {
  for (size_t i = 0; i < interpreter.inputs_size(); ++i) {
    TfLiteTensor* input = interpreter.input(i);
    const size_t count = fread(input->data.raw, 1, input->bytes, file);
    if (count != input->bytes) return i == 0 && count == 0 ? Read::kEnd : Read::kPartOfSample;
  }
  return Read::kSample;
}

bool WriteOutputs(tflite::MicroInterpreter& interpreter, FILE* file) {
  for (size_t i = 0; i < interpreter.outputs_size(); ++i) {
    const TfLiteTensor* output = interpreter.output(i);
    if (fwrite(output->data.raw, 1, output->bytes, file) != output->bytes) return false;
  }
  return true;
}

// Integer scores rank as the real ones do, so there is no need to dequantize them.
template <typename Score>
int TopClass(const Score* scores, size_t bytes) {
  int top = 0;
  for (size_t i = 1; i < bytes / sizeof(Score); ++i) {
    if (scores[i] > scores[top]) top = i;
  }
  return top;
}

int TopClass(const TfLiteTensor& scores) {
  if (scores.type == kTfLiteInt8) return TopClass(scores.data.int8, scores.bytes);
  if (scores.type == kTfLiteUInt8) return TopClass(scores.data.uint8, scores.bytes);
  return TopClass(scores.data.f, scores.bytes);
}

int Fail(const char* message) {
  fprintf(stderr, "error: %s\n", message);
  return 1;
}

}  // namespace

int main() {
  static tflite::MicroMutableOpResolver<model_op_count> resolver;
  if (!model_register_ops(resolver)) return Fail("This TFLite Micro lacks one of the model's ops.");
  static tflite::MicroInterpreter interpreter(tflite::GetModel(model_data), resolver, arena,
                                              sizeof arena);
  if (interpreter.AllocateTensors() != kTfLiteOk) {
    return Fail("The model cannot be set up. If the arena is too small, raise ARENA_KIB.");
  }
  printf("arena: %u of %u bytes\n", static_cast<unsigned>(interpreter.arena_used_bytes()),
         static_cast<unsigned>(sizeof arena));

  FILE* inputs = fopen("inputs.bin", "rb");
  if (inputs == nullptr) return Fail("Cannot read inputs.bin. Write it with check_device.py.");
  FILE* outputs = fopen("outputs.bin", "wb");
  if (outputs == nullptr) return Fail("Cannot write outputs.bin.");
  Read read;
  for (int sample = 0; (read = ReadInputs(interpreter, inputs)) == Read::kSample; ++sample) {
    if (interpreter.Invoke() != kTfLiteOk) return Fail("The model failed.");
    if (!WriteOutputs(interpreter, outputs)) return Fail("Cannot write outputs.bin.");
    printf("sample %d: class %d\n", sample, TopClass(*interpreter.output(0)));
  }
  if (fclose(outputs) != 0) return Fail("Cannot write outputs.bin.");
  return read == Read::kEnd ? 0 : Fail("inputs.bin ends within a sample. Is it for another model?");
}
