use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::*;
use crate::context::Context;
use crate::sys::PAGE;

fn engines(directory: &Path) -> [Engine; 4] {
    let choices = [(false, false), (false, true), (true, false), (true, true)];
    choices.map(|(threads, buffered)| {
        Engine::for_directory(
            &Context::default(),
            &File::open(directory).unwrap(),
            Restrictions { threads, buffered, direct: false },
        )
        .unwrap()
    })
}

fn perform(
    engine: &Engine,
    direction: Direction,
    buffer: Buffer,
    transfers: Vec<Transfer>,
) -> (Buffer, Result<(), TransferError>) {
    let (sender, outcome) = crossbeam_channel::bounded(1);
    engine.submit(Request {
        direction,
        buffer,
        transfers,
        done: Box::new(move |buffer, outcome| drop(sender.send((buffer, outcome)))),
    });
    outcome.recv().unwrap()
}

#[test]
fn every_engine_moves_more_transfers_than_its_queue_holds() {
    const PAGES: usize = 300;
    let (directory, pool) = (Path::new("/var/tmp"), Pool::new(1, PAGES * PAGE).unwrap());
    for engine in engines(directory) {
        let file = engine.adopt(tempfile::tempfile_in(directory).unwrap(), "file".into());
        let pages = |place: fn(usize) -> usize| {
            let transfer = |page| Transfer {
                file: file.clone(),
                position: (place(page) * PAGE) as u64,
                span: page * PAGE..(page + 1) * PAGE,
            };
            (0..PAGES).map(transfer).collect()
        };
        let mut buffer = pool.take();
        buffer.chunks_mut(PAGE).enumerate().for_each(|(number, page)| page.fill(number as u8));
        let (buffer, written) = perform(&engine, Direction::Write, buffer, pages(|page| PAGES - 1 - page));
        let (buffer, read) = perform(&engine, Direction::Read, buffer, pages(|page| page));
        written.and(read).unwrap();
        assert!(
            buffer.chunks(PAGE).rev().enumerate().all(|(number, page)| page == [number as u8; PAGE]),
            "{}",
            engine.method()
        );

        let across_the_end = Transfer { file: file.clone(), position: ((PAGES - 1) * PAGE) as u64, span: 0..2 * PAGE };
        let error = perform(&engine, Direction::Read, buffer, vec![across_the_end]).1.unwrap_err();
        assert_eq!((error.cause.kind(), error.path.to_str()), (io::ErrorKind::UnexpectedEof, Some("file")));
    }
}

#[test]
fn a_direct_transfer_that_is_refused_is_repeated_buffered() {
    let (directory, pool) = (Path::new("/var/tmp"), Pool::new(1, PAGE).unwrap());
    for engine in engines(directory) {
        let file = engine.adopt(tempfile::tempfile_in(directory).unwrap(), "file".into());
        // Misaligned, as ours would be on a device with larger blocks.
        perform(&engine, Direction::Write, pool.take(), vec![Transfer { file: file.clone(), position: 1, span: 0..7 }])
            .1
            .unwrap();
        assert_eq!((file.file.metadata().unwrap().len(), engine.method().direct), (8, false));
    }
}

#[test]
fn keeping_ranges_joins_them_on_a_disk_and_on_a_tmpfs() {
    for directory in ["/var/tmp", "/dev/shm"] {
        for kept in [vec![(0, 3), (5, 6), (8, 9)], vec![(2, 4), (4, 5), (9, 10)], vec![(0, 10)], vec![(7, 8)], vec![]] {
            let file = engines(Path::new(directory))[1].adopt(tempfile::tempfile_in(directory).unwrap(), "file".into());
            (0..10u8).for_each(|page| file.file.write_all_at(&[page; PAGE], u64::from(page) * PAGE as u64).unwrap());
            file.keep_only(&kept.iter().map(|(start, end)| start * PAGE as u64..end * PAGE as u64).collect::<Vec<_>>())
                .unwrap();
            let mut found = vec![0; file.file.metadata().unwrap().len() as usize];
            file.file.read_exact_at(&mut found, 0).unwrap();
            let expected: Vec<u8> =
                kept.iter().flat_map(|(start, end)| *start..*end).flat_map(|page| [page as u8; PAGE]).collect();
            assert!(found == expected, "{kept:?} in {directory}");
        }
    }
}
