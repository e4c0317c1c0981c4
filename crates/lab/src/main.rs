fn main() -> std::process::ExitCode {
    weir_lab::cli::main()
}
