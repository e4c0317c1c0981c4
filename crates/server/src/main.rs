//! `weir`: the command line, and the order in which a broker starts and stops.

mod event_loop;
mod listen;
mod logger;
mod memory;
mod platform;
mod process;

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use weir_config::{Config, Invocation};
use weir_core::{Broker, LogKind};

use event_loop::Acceptor;
use listen::Listener;
use logger::Logger;
use process::Signals;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Mosquitto's exit status for a bad command line or configuration.
const BAD_CONFIG: u8 = 3;

/// An MQTT broker for machines that cannot be babysat.
#[derive(Parser)]
#[command(name = "weir", version, disable_version_flag = true)]
struct Arguments {
    /// Read options from a file in mosquitto.conf's format
    #[arg(short, long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Listen on this loopback port instead of 1883, unless the file has listeners; may be repeated
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Vec<u16>,
    /// Log everything, whatever log_type says
    #[arg(short, long)]
    verbose: bool,
    /// Print the version
    #[arg(long, action = clap::ArgAction::Version)]
    version: (),
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(outcome) => {
            _ = outcome.print();
            return ExitCode::from(if outcome.use_stderr() { BAD_CONFIG } else { 0 });
        }
    };
    let invocation = Invocation {
        file: arguments.config_file.as_deref(),
        ports: &arguments.port,
        is_verbose: arguments.verbose,
        default_memory_limit: memory::default_limit(),
    };
    match Config::load(&invocation).map(serve) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(cause)) => fail(&cause, 1),
        Err(problem) => fail(&problem.to_string(), BAD_CONFIG),
    }
}

fn fail(cause: &str, status: u8) -> ExitCode {
    _ = writeln!(std::io::stderr(), "Error: {cause}.");
    ExitCode::from(status)
}

fn serve(config: Config) -> Result<(), String> {
    // Before any thread starts, so that each inherits the mask.
    let signals = Signals::block()?;
    let heap = memory::Allocator::tune();
    let open_files = process::raise_open_file_limit();
    let listeners = listen::bind_all(&config.endpoints)?;
    let user = process::drop_privileges(config.user.as_deref())?;
    let logger = Logger::start(&config.log, config.settings.log_kinds)?;

    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let (broker, shards) = Broker::start(config.settings.clone(), config.shards.unwrap_or(cores), seed(), heap);
    announce(&config, &listeners, &logger);
    let (count, limit) = (shards.len(), config.settings.memory_limit);
    let user = user.map(|name| format!(", user {name}")).unwrap_or_default();
    logger.log(LogKind::Information, &format!("Shards {count}, memory_limit {limit}, open files {open_files}{user}."));

    let loops = event_loop::prepare(broker, shards, Acceptor::new(listeners, config.tcp_nodelay), signals, &logger)
        .map_err(|error| format!("cannot set up the event loops: {error}"))?;
    logger.log(LogKind::Information, &format!("weir version {VERSION} running"));
    event_loop::run_all(loops)?;
    logger.log(LogKind::Information, &format!("weir version {VERSION} terminating"));
    logger.finish();
    Ok(())
}

/// The standard library keys its hashers from the system's randomness.
fn seed() -> u128 {
    let keys = RandomState::new();
    u128::from(keys.hash_one(0)) << 64 | u128::from(keys.hash_one(1))
}

fn announce(config: &Config, listeners: &[Listener], logger: &Logger) {
    logger.log(LogKind::Information, &format!("weir version {VERSION} starting"));
    for warning in &config.warnings {
        logger.log(LogKind::Warning, &format!("Warning: {warning}."));
    }
    if config.is_local_only {
        let line = "Starting in local only mode: only this machine can connect, over loopback. To serve others, \
                    put a listener in a config file.";
        logger.log(LogKind::Warning, line);
    }
    for Listener { address, .. } in listeners {
        let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
        let line = format!("Opening {family} listen socket on port {} ({}).", address.port(), address.ip());
        logger.log(LogKind::Information, &line);
    }
    for listener in config.settings.listeners.iter().filter(|listener| !listener.allow_anonymous) {
        let line = format!("Warning: port {} admits nobody, because allow_anonymous is false.", listener.port);
        logger.log(LogKind::Warning, &line);
    }
}
