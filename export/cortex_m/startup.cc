// The least that a Cortex-M with a floating-point unit needs before newlib can start `main`.
// A chip's own SDK brings such a file, and a linker script, to use in place of these.

#include <cstdint>
#include <cstdlib>
#include <cstring>

extern "C" {

// From the linker script.
extern uint8_t data_in_flash[], data_start[], data_end[], stack_top[];
// From newlib. It clears the zeroed data, opens semihosting and runs the constructors.
void _start();

void Reset() {
  // Give full access to coprocessors 10 and 11, which are the floating-point unit.
  *reinterpret_cast<volatile uint32_t*>(0xE000ED88) |= 0xFu << 20;
  asm volatile("dsb\n isb" ::: "memory");
  memcpy(data_start, data_in_flash, data_end - data_start);
  _start();
}

void Fault() { _Exit(2); }

}  // extern "C"

struct VectorTable {
  void* initial_stack;
  void (*handlers[3])();
};

// Reset, NMI and hard fault. The other faults are disabled, and so arrive as hard faults.
[[gnu::section(".vectors"), gnu::used]] const VectorTable kVectors = {stack_top,
                                                                      {Reset, Fault, Fault}};
