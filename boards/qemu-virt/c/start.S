/* aarch64 at EL1: a stack, floating point, and the MMU with caches on. QEMU has zeroed the RAM. */
	.section .text.start, "ax"
	.global _start
_start:
	ldr	x0, =stack_top
	mov	sp, x0
	mov	x0, #3 << 20		/* CPACR: no traps for floating point */
	msr	cpacr_el1, x0
	mov	x0, #0xff00		/* attribute 0 is device memory, 1 is write-back */
	msr	mair_el1, x0
	ldr	x0, =page_table
	msr	ttbr0_el1, x0
	ldr	x0, =1 << 23 | 0x3500 | 64 - 31 /* one table, cached walks, 31-bit addresses */
	msr	tcr_el1, x0
	isb
	mrs	x0, sctlr_el1
	mov	x1, #1 << 12 | 1 << 2 | 1 /* both caches, and the MMU */
	orr	x0, x0, x1
	msr	sctlr_el1, x0
	isb
	b	board_main

	.section .rodata
	.balign	4096
page_table:
	.quad	3 << 53 | 0x401		/* a gigabyte of devices */
	.quad	0x40000000 | 0x705	/* and one of RAM */

	.bss
	.balign	16
	.space	256 << 10
stack_top:
