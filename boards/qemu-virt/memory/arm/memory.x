/* QEMU puts the device tree at the start of RAM. */
MEMORY { RAM : ORIGIN = 0x40200000, LENGTH = 30M }

REGION_ALIAS("VECTORS", RAM);
REGION_ALIAS("CODE", RAM);
REGION_ALIAS("DATA", RAM);
REGION_ALIAS("STACKS", RAM);

_sys_stack_size = 128K;
stack_bottom = _sys_stack_low_end;
stack_top = _sys_stack_high_end;
