//! Downloads, and what they leave in the cache.

use super::*;

#[test]
fn a_download_has_the_standard_layout_and_is_never_repeated() {
    let mock = Mock::single();
    let dir = mock.snapshot().unwrap();
    assert_eq!(dir, mock.home.path().join("hub/models--org--model/snapshots").join(COMMIT));
    let etag = hex::encode(digest(&SHA256, &weights()));
    assert_eq!(fs::read_link(dir.join(SINGLE)).unwrap(), Path::new("../../blobs").join(etag));
    assert_eq!(fs::read(dir.join(SINGLE)).unwrap(), weights());
    mock.requests();
    assert_eq!(mock.snapshot().unwrap(), dir);
    assert_eq!(mock.requests(), [""; 0]);
}

#[test]
fn an_interrupted_download_is_invisible_and_resumes() {
    for (ignores_ranges, resumed_at) in [(false, 300), (true, 0)] {
        let mock = Mock::single();
        mock.remote.lock().unwrap().breaks_at = Some(300);
        assert!(mock.snapshot().unwrap_err().to_string().contains("model.safetensors broke"));
        assert!(mock.hub(&[("HF_HUB_OFFLINE", "1")]).snapshot("org/model", COMMIT).is_err());

        mock.remote.lock().unwrap().breaks_at = None;
        mock.remote.lock().unwrap().ignores_ranges = ignores_ranges;
        assert_eq!(fs::read(mock.snapshot().unwrap().join(SINGLE)).unwrap(), weights());
        assert_eq!(mock.requests().pop().unwrap(), format!("GET {SINGLE} {resumed_at}"));
    }
}

#[test]
fn a_corrupt_download_is_discarded() {
    let mock = Mock::single();
    mock.remote.lock().unwrap().corrupts = true;
    assert!(mock.snapshot().unwrap_err().to_string().contains("checksum"));
    mock.remote.lock().unwrap().corrupts = false;
    assert_eq!(fs::read(mock.snapshot().unwrap().join(SINGLE)).unwrap(), weights());
}

#[test]
fn simultaneous_downloads_fetch_each_file_once() {
    let mock = Mock::single();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(fs::read(mock.snapshot().unwrap().join(SINGLE)).unwrap(), weights());
            });
        }
    });
    assert_eq!(mock.requests().iter().filter(|request| request.starts_with("GET")).count(), 3);
}

#[test]
fn offline_makes_no_request_and_uses_what_other_tools_cached() {
    let mock = Mock::single();
    let offline = mock.hub(&[("HF_HUB_OFFLINE", "TRUE")]);
    let error = offline.snapshot("org/model", COMMIT).unwrap_err();
    assert!(error.to_string().contains("HF_HUB_OFFLINE"));
    assert_eq!(mock.requests(), [""; 0]);

    let dir = mock.hub(&[]).snapshot("org/model", "main").unwrap();
    fs::remove_dir_all(dir.join("../../.no_exist")).unwrap();
    mock.requests();
    assert_eq!(offline.snapshot("org/model", "main").unwrap(), dir);
    assert_eq!(mock.requests(), [""; 0]);
}

#[test]
fn a_gated_model_asks_for_the_token_and_resolves_with_it() {
    let mock = Mock::single();
    mock.remote.lock().unwrap().token = Some("made-up");
    assert!(mock.hub(&[]).resolve("org/model", None).unwrap_err().to_string().contains("HF_TOKEN"));
    let resolved = mock.hub(&[("HF_TOKEN", "made-up")]).resolve("org/model", None).unwrap();
    assert_eq!(resolved, Resolved { commit: COMMIT.into(), config: "{}".into() });
}

#[test]
fn pickles_and_names_that_leave_the_cache_are_refused() {
    let mock = Mock::new(&[("pytorch_model.bin", weights())]);
    assert!(mock.snapshot().unwrap_err().to_string().contains("pickles are never loaded"));
    for (id, revision) in [("../model", COMMIT), ("a/b/c", COMMIT), ("org/model", "../main")] {
        assert!(mock.hub(&[]).snapshot(id, revision).unwrap_err().to_string().contains("is not a"));
    }
    let mock = Mock::new(&[(INDEX, br#"{"weight_map": {"a": "../a.safetensors"}}"#.to_vec())]);
    assert!(mock.snapshot().unwrap_err().to_string().contains("not a shard in its folder"));
}

#[test]
fn fetch_copies_every_shard_and_overwrites_nothing() {
    let index = br#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#.to_vec();
    let mock =
        Mock::new(&[(INDEX, index), ("1.safetensors", weights()), ("2.safetensors", vec![2])]);
    let dir = mock.home.path().join("copy");
    for _ in 0..2 {
        mock.hub(&[]).fetch("org/model", COMMIT, &dir).unwrap();
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 5);
    }
    assert!(!dir.join("2.safetensors").is_symlink());
    fs::write(dir.join(CONFIG), "mine").unwrap();
    let error = mock.hub(&[]).fetch("org/model", COMMIT, &dir).unwrap_err();
    assert!(error.to_string().contains("config.json exists and differs"));
    assert_eq!(fs::read_to_string(dir.join(CONFIG)).unwrap(), "mine");
}

#[test]
fn only_the_hubs_own_word_marks_a_file_as_absent() {
    let mock = Mock::new(&[(SINGLE, weights()), (EXTRAS[0], b"{}".to_vec())]);
    let dir = mock.hub(&[]).without_weights("org/model", COMMIT).unwrap();
    fs::remove_file(dir.join(EXTRAS[0])).unwrap();
    mock.script(&["404 X", "404 X", "404 X"]);
    assert!(mock.snapshot().unwrap_err().to_string().contains("no safetensors weights"));
    assert_eq!(mock.snapshot().unwrap(), dir);
    assert!(dir.join(EXTRAS[0]).exists());
}

#[test]
fn a_whole_cache_serves_at_once_whatever_the_hub_says_of_optional_files() {
    let mock = Mock::single();
    let dir = mock.hub(&[]).snapshot("org/model", "main").unwrap();
    fs::remove_dir_all(dir.join("../../.no_exist")).unwrap();
    for status in ["503 X", "401 X", "405 X", "200 X"] {
        mock.script(&["503 X", status]);
        assert_eq!(mock.hub(&[]).snapshot("org/model", "main").unwrap(), dir);
    }
    assert_eq!(
        mock.hub(&[("CURL_CA_BUNDLE", "/dev/null")]).snapshot("org/model", COMMIT).unwrap(),
        dir
    );
    assert_eq!(pauses(), [0; 0]);
}

#[test]
fn a_template_in_a_folder_is_downloaded_and_fetched() {
    let mock = Mock::new(&[(SINGLE, weights()), (TOOL_TEMPLATE, b"tools".to_vec())]);
    let dir = mock.home.path().join("copy");
    mock.hub(&[]).fetch("org/model", COMMIT, &dir).unwrap();
    assert_eq!(fs::read(dir.join(TOOL_TEMPLATE)).unwrap(), b"tools");
}
