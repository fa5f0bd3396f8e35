// The firmware: from reset to `run`, in 64-bit mode, with every vector and tile register enabled.
#define ROM 0xf0000
#define PAGE_MAP 0x1000
#define GIGABYTE_PAGES 0x2000
#define STACK_TOP 0x800000

    .section .rom, "ax"
    .code16
start:
    // The first gigabyte is mapped to itself, as one page.
    movl $GIGABYTE_PAGES | 0x3, PAGE_MAP // present, writable
    movl $0x83, GIGABYTE_PAGES           // present, writable, a whole page
    mov $PAGE_MAP, %eax
    mov %eax, %cr3
    mov $0x40620, %eax // PAE, SSE and XSAVE
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    rdmsr
    or $0x100, %eax // long mode
    wrmsr
    lgdtl %cs:descriptors - start
    mov $0x80000023, %eax // paging, protection and the floating-point unit
    mov %eax, %cr0
    ljmpl $8, $long_mode

    .code64
long_mode:
    mov $STACK_TOP, %esp
    fninit
    mov $0xd, %eax // This leaf of CPUID lists the registers that the processor has.
    xor %ecx, %ecx
    cpuid
    xor %ecx, %ecx
    xsetbv
    call run

descriptors:
    .word 15
    .long table
table:
    .quad 0, 0x00209b0000000000 // nothing, then 64-bit code

    .org 0xfff0 // where the processor begins
    .code16
    ljmp $ROM >> 4, $0
    .org 0x10000

    .section .note.GNU-stack
