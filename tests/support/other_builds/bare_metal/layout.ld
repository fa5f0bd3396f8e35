ENTRY(run)
SECTIONS {
    .rom 0xf0000 : { *(.rom) }
    .ram 0x800000 : { *(.text*) *(.rodata*) *(.data*) *(.got*) *(.bss*) standard_input = .; }
    /DISCARD/ : { *(.note*) *(.eh_frame) }
}
