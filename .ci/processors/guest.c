// Runs one static Linux program in Bochs, alone and in ring 0. Linux itself enables AMX only on a processor that also has
// extended feature disable (XFD), which Bochs lacks.
//
// The boot loader passes the program as a Multiboot module, with its arguments. It gets no files and no threads.

#include <asm/prctl.h>
#include <elf.h>
#include <errno.h>
#include <stdint.h>
#include <sys/syscall.h>

// Where things go in the guest's 2 GiB, which are mapped one to one and start as zeros.
enum { PROGRAM = 256 << 20, STACK_TOP = 512 << 20, MAPPINGS = STACK_TOP, HEAP = 640 << 20, HEAP_END = 2040 << 20 };
enum { CONSOLE_PORT = 0xe9, SHUTDOWN_PORT = 0x8900 };
enum { LSTAR = 0xc0000082, STAR = 0xc0000081, FS_BASE = 0xc0000100 };
// x87, SSE, AVX, the three of AVX-512 and the two of AMX.
enum { REGISTER_STATES = 0x600e7 };

asm(".section .text.boot, \"ax\"\n"
    ".code32\n"
    ".long 0x1badb002, 0, -0x1badb002\n"
    ".globl start\n"
    "start: mov $handler_stack, %esp\n"
    "  mov $top_table, %eax; mov %eax, %cr3\n"
    "  mov $0x40620, %eax; mov %eax, %cr4\n"  // PAE, SSE and XSAVE
    "  mov $0xc0000080, %ecx; mov $0x101, %eax; xor %edx, %edx; wrmsr\n"  // long mode and `syscall`
    "  mov $0x80000033, %eax; mov %eax, %cr0\n"  // paging
    "  lgdt segments; ljmp $8, $1f\n"
    ".code64\n"
    "1: mov %ebx, %edi; call boot\n"
    // `syscall` keeps every register but rax, rcx and r11.
    "system_call: mov %rsp, program_stack; mov $handler_stack, %esp\n"
    "  .irp r, rcx, rdi, rsi, rdx, r8, r9, r10, r11; push %\\r; .endr\n"
    "  mov %rax, %rcx; call serve\n"
    "  .irp r, r11, r10, r9, r8, rdx, rsi, rdi, rcx; pop %\\r; .endr\n"
    "  mov program_stack, %rsp; jmp *%rcx\n"
    ".data\n"
    ".align 4096\n"
    "top_table: .quad gigabytes + 3; .align 4096\n"
    "gigabytes: .quad 0x83, 0x40000083; .align 4096\n"
    "segments: .word 23; .long segments; .word 0; .quad 0x00af9a000000ffff, 0x00cf92000000ffff\n"
    "program_stack: .quad 0\n"
    ".align 16; .skip 4096; handler_stack:\n"
    ".text\n");

extern char system_call[];

static void write_msr(uint32_t index, uint64_t value) {
    asm volatile("wrmsr" : : "c"(index), "a"((uint32_t)value), "d"(value >> 32));
}

static void send(uint16_t port, const char *text, long length) {
    asm volatile("rep outsb" : "+S"(text), "+c"(length) : "d"(port) : "memory");
}

long serve(long first, long second, long third, long number) {
    static long mappings = MAPPINGS, heap = HEAP, threads;
    switch (number) {
    case SYS_write:
        send(CONSOLE_PORT, (char *)second, third);
        return third;
    case SYS_brk:
        return heap = first > heap && first < HEAP_END ? first : heap;
    case SYS_mmap:
        second = (second + 4095) & -4096;
        return mappings + second > HEAP ? -ENOMEM : (mappings += second) - second;
    case SYS_arch_prctl:
        if (first == ARCH_SET_FS) write_msr(FS_BASE, second);
        return first == ARCH_SET_FS || (first == ARCH_REQ_XCOMP_PERM && second == 18) ? 0 : -EINVAL;
    case SYS_clock_gettime:
        ((long *)second)[0] = ((long *)second)[1] = 0;
        return 0;
    case SYS_getrandom:
        return second;
    case SYS_getpid: case SYS_gettid: case SYS_set_tid_address:
        return 1;
    case SYS_futex: case SYS_mprotect: case SYS_munmap: case SYS_poll: case SYS_rt_sigaction: case SYS_sigaltstack:
        return 0;
    case SYS_clone:
        // The errors after which Rust's test harness, and then rayon, work on the calling thread.
        return threads++ ? -ENOSYS : -EAGAIN;
    case SYS_exit_group:
        send(SHUTDOWN_PORT, "Shutdown", 8);
        return 0;
    default:
        return -ENOSYS;
    }
}

void boot(const uint32_t *multiboot) {
    const uint32_t *module = (uint32_t *)(long)multiboot[6];
    const char *file = (char *)(long)module[0];
    const Elf64_Ehdr *header = (Elf64_Ehdr *)file;
    const Elf64_Phdr *segments = (Elf64_Phdr *)(file + header->e_phoff);
    for (const Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++) {
        const char *from = file + segment->p_offset;
        long to = PROGRAM + segment->p_vaddr, length = segment->p_type == PT_LOAD ? segment->p_filesz : 0;
        asm volatile("rep movsb" : "+S"(from), "+D"(to), "+c"(length) : : "memory");
    }

    // The first stack of a Linux process: the arguments' count, the arguments, the environment and the auxiliary vector.
    long *stack = (long *)STACK_TOP - 512, *next = stack + 1;
    for (char *text = (char *)(long)module[2]; *text; ++*stack) {
        *next++ = (long)text;
        while (*text && *text != ' ') text++;
        while (*text == ' ') *text++ = 0;
    }
    // malloc must use the heap alone and never shrink it, since `serve` takes no memory back.
    const long rest[] = {0, (long)"GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000", 0,
                         AT_PHDR, PROGRAM + header->e_phoff, AT_PHNUM, header->e_phnum, AT_PAGESZ, 4096,
                         AT_RANDOM, (long)file, AT_NULL};
    for (unsigned index = 0; index < sizeof rest / sizeof *rest; index++) *next++ = rest[index];

    write_msr(STAR, 8L << 32);
    write_msr(LSTAR, (long)system_call);
    asm volatile("xsetbv" : : "c"(0), "a"(REGISTER_STATES), "d"(0));
    asm volatile("mov %0, %%rsp; jmp *%1" : : "r"(stack), "r"(PROGRAM + header->e_entry), "d"(0L) : "memory");
}
