// As much of the C library as run_layer.c and the kernels use, with no operating system under it.
//
// Standard input follows the program in memory. Whatever is written goes to the printer port.
#include <stddef.h>
#include <sys/io.h>

#define PRINTER_DATA 0x378
#define PRINTER_CONTROL 0x37a
#define BOCHS_CONTROL 0x8900

extern const char standard_input[];
void *stdin, *stdout;
int main(void);

void run(void) {
    main();
    outsb(BOCHS_CONTROL, "Shutdown", 8);
}

// With no handlers, any exception stops Bochs, which then logs the instruction.
_Noreturn void abort(void) { __builtin_trap(); }

void *memcpy(void *to, const void *from, size_t size) {
    void *next = to;
    __asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size)::"memory");
    return to;
}

void *memset(void *to, int value, size_t size) {
    void *next = to;
    __asm__ volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(value) : "memory");
    return to;
}

void *aligned_alloc(size_t alignment, size_t size) {
    static size_t unused = 16 << 20;
    size_t start = (unused + alignment - 1) / alignment * alignment;
    unused = start + size;
    return memset((void *)start, 0xff, size); // NaNs, so that memory which nothing has set shows
}

size_t fread(void *to, size_t size, size_t count, void *file) {
    static const char *next = standard_input;
    memcpy(to, next, size * count);
    next += size * count;
    return count;
}

size_t fwrite(const void *from, size_t size, size_t count, void *file) {
    for (size_t i = 0; i < size * count; i++) {
        outb(((const char *)from)[i], PRINTER_DATA);
        outb(0x0d, PRINTER_CONTROL); // The lowest bit is the strobe.
        outb(0x0c, PRINTER_CONTROL);
    }
    return count;
}

int fputs(const char *text, void *file) {
    while (*text) fwrite(text++, 1, 1, file);
    return 0;
}

static float logarithm(long double x) {
    __asm__("fldln2; fxch; fyl2x" : "+t"(x));
    return x;
}
float logf(float x) { return logarithm(x); }
float log1pf(float x) { return logarithm(1.L + x); }

// One thread does every task, so it never waits for another.
int omp_get_thread_num(void) { return 0; }
int clock_gettime(int clock, void *time) { abort(); }
int nanosleep(const void *duration, void *left) { abort(); }

// The kernels' only system call asks for the tiles, which boot.S has enabled.
long syscall(long number, ...) { return 0; }
