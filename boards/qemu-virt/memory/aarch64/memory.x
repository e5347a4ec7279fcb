/* QEMU puts the device tree at the start of RAM. */
MEMORY { image : ORIGIN = 0x40200000, LENGTH = 30M }

stack_bottom = boot_stack_begin;
stack_top = boot_stack_end;
