ENTRY(_start)
SECTIONS {
	/* QEMU puts the device tree at the start of RAM. */
	. = 0x40200000;
	.text : { KEEP(*(.text.start)) *(.text .text.*) }
	.rodata : { *(.rodata .rodata.*) }
	.data : { *(.data .data.*) }
	.bss : { *(.bss .bss.*) }
}
