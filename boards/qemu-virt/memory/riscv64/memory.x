/* Code runs from flash: defmt's strings have addresses near zero, and RAM is over 2 GiB from there. */
MEMORY {
    FLASH : ORIGIN = 0x20000000, LENGTH = 32M
    RESET : ORIGIN = 0x80000000, LENGTH = 4K
    RAM : ORIGIN = 0x80001000, LENGTH = 32M - 4K
}

REGION_ALIAS("REGION_TEXT", FLASH);
REGION_ALIAS("REGION_RODATA", FLASH);
REGION_ALIAS("REGION_DATA", RAM);
REGION_ALIAS("REGION_BSS", RAM);
REGION_ALIAS("REGION_HEAP", RAM);
REGION_ALIAS("REGION_STACK", RAM);

SECTIONS { .reset : { KEEP(*(.reset)) } > RESET }

stack_top = ORIGIN(RAM) + LENGTH(RAM);
stack_bottom = stack_top - 128K;
